from tests.transformers.conftest import own_datasets_cache, quick_collections, said

__all__ = ["own_datasets_cache", "quick_collections", "said"]
