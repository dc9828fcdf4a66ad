"""Seeded damage to a valid file."""

import random

_PIECES = [
    *(bytes([byte]) for byte in b" \t\r\n,;|\"'#=-+.e019\0\xff\xc3"),
    *(text.encode() for text in ("nan", "inf", "1e999", "1,250", "\ufeff", "\u3000", "\u0663", "token", "weight")),
    b"9" * 5000,
]


def damaged(original, count, seed=0):
    """`count` copies of the bytes `original`, each with a few insertions, replacements, deletions or a cut."""
    generator = random.Random(seed)
    for _ in range(count):
        data = bytearray(original)
        for _ in range(generator.randint(1, 4)):
            start = generator.randint(0, len(data))
            length = generator.choice([0, 0, 0, 1, 1, 1, 2, 5, 20, len(data)])
            data[start : start + length] = generator.choice(
                [b"", generator.randbytes(1), *generator.sample(_PIECES, 4)]
            )
        yield bytes(data)
