import itertools
import random

import networkx as nx
from hypothesis import given
from hypothesis import strategies as st

from tracefit.planner.choose import Planner
from tracefit.planner.segment import Op


def random_step(seed, count, segments=1):
    """Ops ("f", i) make values "v<i>", and ops ("b", i) read some of those and make gradients "g<i>"."""
    draw, graph = random.Random(seed), nx.DiGraph()
    inputs = [{max(0, i - draw.choice([1, 1, 2, 3])) for _ in range(draw.randint(1, 2)) if i} for i in range(count)]
    sizes = [draw.choice([1, 2, 2, 4, 8, 11]) * 100 for _ in range(count)]
    for kind, value, order in (("f", "v", range(count)), ("b", "g", reversed(range(count)))):
        for i in order:
            graph.add_node(
                (kind, i), op=Op(i * segments // count, kind == "b", draw.choice([1, 1, 3, 20]) * draw.random())
            )
            read = [f"v{j}" for j in sorted(inputs[i])]
            if kind == "b":
                read = [name for name in (*read, f"v{i}") if draw.random() < 0.7] + [f"g{i + 1}"] * (i + 1 < count)
            graph.add_edges_from((name, (kind, i)) for name in read)
            graph.add_node(f"{value}{i}", bytes=sizes[i])
            graph.add_edge((kind, i), f"{value}{i}")
    return graph


def simulate(graph, repeated):
    """Written apart from the planner's own model. It raises KeyError if an op reads something that is not there."""
    ops = {node: op for node, op in graph.nodes(data="op") if op}
    steps, again = [], {}

    def run(node, segment, is_backward, suffix=""):
        for name in graph.pred[node] if is_backward else ():
            (maker,) = graph.pred[name]
            if maker in repeated and name not in again:
                run(maker, segment, True, "'")
                again[name] = name + "'"
            elif name in repeated and name not in again:  # It was offloaded.
                again[name] = name + "'"
                steps.append((segment, True, 0, [], [again[name]]))
        names = [again.get(name, name) for name in graph.pred[node]], [name + suffix for name in graph.succ[node]]
        steps.append((segment, is_backward, ops[node].cost if suffix else 0, *names))

    for node, op in ops.items():
        run(node, op.segment, op.is_backward)
    last = {name: time for time, (*_, read, made) in enumerate(steps) for name in (*read, *made)}
    peaks, live = [[0] * (max(op.segment for op in ops.values()) + 1) for _ in range(2)], {}
    for time, (segment, is_backward, _, read, made) in enumerate(steps):
        live |= {name: live[name] for name in read} | {name: graph.nodes[name.rstrip("'")]["bytes"] for name in made}
        peaks[is_backward][segment] = max(peaks[is_backward][segment], sum(live.values()))
        live = {name: size for name, size in live.items() if last[name] > time}
    return (*peaks, max(map(max, peaks))), sum(step[2] for step in steps)


def plan_for(graph, budget, planner=None):
    return (planner or Planner()).plan(graph, budget, lambda repeated: simulate(graph, repeated)[0])


def test_within_five_percent_of_an_exact_search():
    for seed in range(8):
        graph, planner = random_step(seed, 11), Planner()
        subsets = itertools.product([False, True], repeat=11)
        results = [simulate(graph, {("f", i) for i in itertools.compress(range(11), each)}) for each in subsets]
        for budget in sorted({peaks[-1] for peaks, _ in results}):
            optimum = min(cost for peaks, cost in results if peaks[-1] <= budget)
            peaks, cost = simulate(graph, plan_for(graph, budget, planner).repeated)
            assert peaks[-1] <= budget
            assert cost <= 1.05 * optimum


@given(st.integers(0, 10**6), st.integers(2, 36), st.integers(3, 5), st.floats(0, 1.2))
def test_every_plan_is_valid_and_within_its_budget(seed, count, segments, slack):
    graph, planner = random_step(seed, count, min(segments, count)), Planner()
    smallest, largest = plan_for(graph, 0, planner).peak, simulate(graph, ())[0][-1]
    budget = int(smallest + slack * (largest - smallest))
    plan = plan_for(graph, budget, planner)
    assert simulate(graph, plan.repeated)[0][-1] == plan.peak <= budget
    assert plan == plan_for(graph, budget)
    assert bool(plan.repeated) == (budget < largest)


@given(st.integers(0, 10**6), st.integers(6, 24), st.floats(0.001, 0.05), st.floats(0.3, 1))
def test_offloading_never_makes_a_plan_slower_or_larger(seed, count, price, share):
    graph = random_step(seed, count, 3)
    budget = int(share * simulate(graph, ())[0][-1])
    without = plan_for(graph, budget)
    for name in (name for name in graph if name[0] == "v"):
        graph.nodes[name]["offload"] = price * graph.nodes[name]["bytes"]
    plan = plan_for(graph, budget)
    assert plan.peak == simulate(graph, plan.repeated)[0][-1]
    assert (max(plan.peak, budget), plan.cost) <= (max(without.peak, budget), without.cost)


def test_near_misses_do_not_end_in_the_smallest_plan():
    graph = random_step(3, 200, 40)
    smallest, largest = plan_for(graph, 0), simulate(graph, ())[0][-1]
    budget, calls = (smallest.peak + largest) // 2, itertools.count()

    def always_over(repeated):
        """By bytes that belong to no segment, so that only a lower target helps."""
        forward, backward, peak = simulate(graph, repeated)[0]
        return forward, backward, peak + 300 * bool(next(calls))

    plan = Planner().plan(graph, budget, always_over)
    assert plan.peak <= budget and plan.cost < 0.5 * smallest.cost
