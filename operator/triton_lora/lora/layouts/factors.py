"""Tells from the tensors of one module which kind of delta they make."""

from collections.abc import Mapping

from triton_lora.errors import Refusal
from triton_lora.lora.deltas import Delta, Dense, Hadamard, Kronecker, LowRank, Stacked
from triton_lora.lora.formats.tensors import StoredTensor, matrix_of, transposed


class _Factors:
    """Hands out each tensor once, so that what is left over can be refused."""

    def __init__(self, tensors: Mapping[str, StoredTensor]) -> None:
        self.left = dict(tensors)
        self._first = next(iter(tensors.values()))

    def take(self, role: str) -> StoredTensor:
        if role not in self.left:
            raise corrupt(f"{self._first.name} lacks its partner, the module's `{role}` tensor")
        return self.left.pop(role)

    def product(self, up: str, down: str, core: str = "", *, transposed: bool = False) -> LowRank:
        middle = self.left.pop(core, None)
        flipped = middle is not None and core != "core"
        product = LowRank(self.take(up), self.take(down), middle, flipped, transposed)
        if not product.factors_agree():
            raise corrupt(
                f"{product.up.name} has shape {list(product.up.shape)}, which cannot be multiplied "
                f"with {product.down.name} of shape {list(product.down.shape)}"
            )
        return product

    def kronecker_side(self, role: str, core: str = "") -> Dense | LowRank:
        if role not in self.left:
            return self.product(f"{role}_a", f"{role}_b", core)
        whole = self.take(role)
        if len(whole.shape) < 2:
            raise corrupt(f"{whole.name} has shape {list(whole.shape)}, which is not a matrix")
        return Dense(whole)


def corrupt(problem: str) -> Refusal:
    return Refusal("CorruptAdapter", f"{problem}. Save or download the adapter again.")


def disagrees(problem: str) -> Refusal:
    return Refusal("CorruptAdapter", f"{problem}. Use the config and weights of the same save.")


def merged_parts(tensors: Mapping[str, StoredTensor]) -> int:
    """Returns how many factor pairs a MergedLinear stacks in A and B, or 1 for other layers."""
    up, down = tensors.get("up"), tensors.get("down")
    if len(tensors) != 2 or not up or not down or len(down.shape) != 2:
        return 1
    if len(up.shape) < 2 or up.shape[2:] not in ((), (1,)):
        return 1
    parts, rest = divmod(down.shape[0], up.shape[1])
    return 1 if rest or up.shape[0] % parts else parts


def read_delta(tensors: Mapping[str, StoredTensor]) -> tuple[Delta, int | None]:
    """Returns the delta and the rank that divides alpha. A LoKr of whole matrices has no rank."""
    factors = _Factors(tensors)
    delta, rank = _delta_of(factors)
    for stray in factors.left.values():
        raise corrupt(f"{stray.name} does not go with the other tensors of its module")
    return delta, rank


def _delta_of(factors: _Factors) -> tuple[Delta, int | None]:
    kinds = {role.partition("_")[0] for role in factors.left}
    if "difference" in kinds:
        return Dense(factors.take("difference")), None
    if "hada" in kinds:
        first = factors.product("hada_w1_a", "hada_w1_b", "hada_t1")
        second = factors.product("hada_w2_a", "hada_w2_b", "hada_t2")
        if first.shape != second.shape:
            raise corrupt(f"{first.up.name} and {second.up.name} make products of unequal shape")
        return Hadamard(first, second), first.rank
    if "lokr" in kinds:
        outer = factors.kronecker_side("lokr_w1")
        inner = factors.kronecker_side("lokr_w2", "lokr_t2")
        if any(size != 1 for size in outer.shape[2:]):
            raise corrupt(f"A lokr_w1 has shape {list(outer.shape)}, which is not a matrix")
        ranks = (side.rank for side in (inner, outer) if isinstance(side, LowRank))
        return Kronecker(outer, inner), next(ranks, None)
    if "embedding" in kinds:
        product = factors.product("embedding_up", "embedding_down", transposed=True)
    else:
        product = factors.product("up", "down", "core")
    return product, product.rank


def read_mlx_delta(tensors: Mapping[str, StoredTensor]) -> tuple[Delta, int | None]:
    if all(len(tensor.shape) == 2 for tensor in tensors.values()):
        return read_delta({role: transposed(tensor) for role, tensor in tensors.items()})
    # The factors of experts are stacked, and are not transposed.
    first = next(iter(tensors.values()))
    if any(len(each.shape) != 3 or each.shape[0] != first.shape[0] for each in tensors.values()):
        raise corrupt(f"{first.name} and its partner are not both matrices or both stacks of them")
    experts = [
        read_delta({role: matrix_of(tensor, number) for role, tensor in tensors.items()})
        for number in range(first.shape[0])
    ]
    return Stacked(tuple(delta for delta, _ in experts)), experts[0][1]
