"""Small changes to sound input, which reach further into a parser than noise does."""

import copy

_NUMBERS = (0, 1, 2, -1, 127, 255, 2**15, 2**16 - 1, 2**31 - 1, 2**32 - 1, 2**40, 2**63, 2**64 - 1)
_VALUES = (
    *_NUMBERS,
    *(None, True, False, 0.5, 1e308, -1e-320, float("nan"), float("inf"), 10**400),
    *("", "8", "all", "F16", "BF16", "I64", "BOOL", "\0", "\ud800", "../x", "x" * 5000),
    *("(", ".*", "(.*)*x", "(.|.)*x"),
    *([], [[]], [0], [None], [1, 1, 1, 1], [2**31, 2**31], ["q_proj"]),
    *({}, {"": {}}, {"q_proj": 0}, {"q_proj": "8"}, {"(": 1}, {"(.*)*x": 2}, {"(.|.)*x": 2}),
)
_PIECES = (
    *"/.:@?#%\\[]; -_\0\n0\u0663\uff11\u017f\ud800",
    *("..", "//", "://", "%2e", "%2F", "%25", "%00", "sha256:", "refs/pr/", "h", "m", "s", "Gi"),
    *("9" * 30, "a" * 300, "a/" * 300, ":a" * 300),
)


def of_bytes(chance, data):
    data = bytearray(data)
    for _ in range(chance.choice((1, 1, 2, 6))):
        # Headers and directories lie at the ends.
        near = min(int(chance.expovariate(1 / 200)), len(data))
        at = chance.choice((near, len(data) - near, chance.randint(0, len(data))))
        size = chance.choice((1, 1, 2, 4, 8))
        match chance.randrange(9):
            case 0:
                del data[at:]
            case 1:
                del data[at : at + size]
            case 2:
                data[at:at] = data[at : at + 8 * size] * chance.choice((1, 100))
            case 3 | 4 | 5:
                number = chance.choice(_NUMBERS) % 256**size
                data[at : at + size] = number.to_bytes(size, "little")
            case _:
                data[at : at + size] = chance.randbytes(size)
    return bytes(data)


def of_text(chance, text):
    for _ in range(chance.choice((1, 1, 2, 4))):
        at = chance.randint(0, len(text))
        text = text[:at] + chance.choice(_PIECES) + text[at + chance.choice((0, 0, 1, 5)) :]
    return text


def of_json(chance, document):
    document = copy.deepcopy(document)
    for _ in range(chance.choice((1, 1, 2, 3))):
        if not (places := list(_places(document))):
            break
        holder, key = chance.choice(places)
        match chance.randrange(8):
            case 0:
                del holder[key]
            case 1 if isinstance(key, str):
                holder[of_text(chance, key)] = holder.pop(key)
            case _:
                holder[key] = copy.deepcopy(chance.choice(_VALUES))
    return document


def _places(value):
    if isinstance(value, dict | list):
        for key in value if isinstance(value, dict) else range(len(value)):
            yield value, key
            yield from _places(value[key])
