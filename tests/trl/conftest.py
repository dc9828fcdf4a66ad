from tests.transformers.conftest import quick_collections, said

__all__ = ["quick_collections", "said"]
