"""Two schedule primitives, and a schedule rule that uses one of them."""

from nnopt.extend import (
    ScheduleRule,
    define_primitive,
    index,
    insert_pass,
    loop,
    operand_loads,
    require,
    sole_contraction,
)


@define_primitive
def tile(state, row: str, column: str, height: int, width: int):
    """Cut two axes into tiles. Each becomes NAME_out over the tiles, and NAME_in within one."""
    require(state.loop_of(row) is state.loop_of(column), "the axes must belong to one loop")
    state.step("split", row, height, f"{row}_out", f"{row}_in")
    state.step("split", column, width, f"{column}_out", f"{column}_in")
    state.step("reorder", f"{row}_out", f"{column}_out", f"{row}_in", f"{column}_in")


@define_primitive
def reverse(state, name: str):
    """Run an axis backwards."""
    axis = state.axis(name)  # It refuses an ordered axis, whose direction matters.
    state.replace_axes([name], [axis], {name: axis.extent - 1 - index.variable(name)})


class TiledProducts(ScheduleRule):
    """Give a register tile of 4 rows by 2 vectors to products that read whole rows of weights."""

    name = "tiled-products"

    def schedule(self, plan, nest):
        reduction = sole_contraction(nest)
        loads = reduction and operand_loads(reduction)
        if not loads or len(nest.names) < 2:
            return False
        *_, row, column = nest.names
        if [index.stride_along(load.offset, column) for load in loads] != [0, 1]:
            return False
        lanes = plan.machine.lanes(loop.dtype_of(reduction.result))
        plan.step_or_decline("tile", row, column, 4, 2 * lanes)
        plan.step("unroll", f"{row}_in")
        plan.step("vectorize", f"{column}_in", lanes)
        plan.run_in_parallel(nest, nest.names[:-2])
        return True


insert_pass(TiledProducts, before="schedule")
