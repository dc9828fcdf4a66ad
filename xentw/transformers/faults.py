"""Checks of a batch whose outcome is read later, since reading it makes the host wait for the device."""

from torch import Tensor


class Faults:
    def __init__(self) -> None:
        self._found: dict[str, Tensor] = {}

    def note(self, is_found: Tensor, message: str) -> None:
        """`is_found` is one boolean."""
        earlier = self._found.get(message)
        self._found[message] = is_found if earlier is None else earlier | is_found

    def raise_if_any(self) -> None:
        found, self._found = self._found, {}
        for message, is_found in found.items():
            if is_found:
                raise ValueError(message)
