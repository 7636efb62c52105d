"""Run ONNX's node cases through `nnopt.backend`.

With no option, fail if a case misses that is not in `misses.txt`. `--record` writes that file and
`docs/operators.md` anew. A pattern picks cases by name and shows why each of them misses.
"""

import argparse
import collections
import os
import re
import sys
import warnings
from concurrent.futures import ProcessPoolExecutor
from multiprocessing import get_context
from pathlib import Path

import numpy as np
import onnx
from onnx import numpy_helper
from onnx.backend.test.case.node import collect_testcases
from onnx.backend.test.runner import Runner

import nnopt
import nnopt.backend
from nnopt.abi.entropy import fixed_entropy

MISSES = Path(__file__).with_name("misses.txt")
TABLE = Path(__file__).parents[2] / "docs" / "operators.md"
RANDOM = re.compile(r"test_(bernoulli|training_dropout(?!_zero))")
"""The expected values of these cases come from NumPy's own generator."""

CASES = {}


def as_value(value):
    return numpy_helper.to_array(value) if isinstance(value, onnx.TensorProto) else value


def flattened(values):
    """Each sequence as its length and its tensors: ONNX's comparer fails on a scalar in one."""
    lists = ([np.array(len(x)), *x] if isinstance(x, list) else [x] for x in values)
    return [as_value(value) for items in lists for value in items]


@fixed_entropy()  # A few random draws might otherwise match the expected ones by chance.
def judge(name):
    """One of passed, refused, random and wrong, and the reason."""
    case = CASES[name]
    try:
        prepared = nnopt.backend.prepare(case.model)
        for inputs, expected in case.data_sets:
            outputs = prepared.run([as_value(x) for x in inputs])
            Runner.assert_similar_outputs(
                flattened(expected), flattened(outputs), case.rtol, case.atol
            )
    except nnopt.Error as error:
        return "refused", str(error)
    except AssertionError as error:
        return "random" if RANDOM.match(name) else "wrong", " ".join(str(error).split())
    except Exception as error:
        return "wrong", f"{type(error).__name__}: {error}"
    return "passed", ""


def operator_of(name):
    """An expanded case counts for the operator that it expands."""
    node = CASES.get(re.sub(r"_expanded.*", "", name), CASES[name]).model.graph.node
    kinds = [".".join(filter(None, (n.domain, n.op_type))) for n in node]
    return next((kind for kind in kinds if kind in ("If", "Loop", "Scan")), kinds[-1])


def cause_of_refusal(error):
    """A refusal may be for the case's opset or types, although the operator is supported."""
    if opset := re.search(r"uses opset (\d+)", error):
        return f"The operator is supported, but its cases use opset {opset[1]}"
    if "type string" in error:
        return "Strings"
    return "Unsupported operator" if "unsupported operator" in error else " ".join(error.split())


def write_table(verdicts):
    rows, causes = collections.defaultdict(collections.Counter), collections.defaultdict(set)
    for name, (verdict, reason) in verdicts.items():
        rows[operator_of(name)][verdict] += 1
        if verdict == "refused":
            causes[operator_of(name)].add(cause_of_refusal(reason))
    totals = sum(rows.values(), collections.Counter())
    complete = [f"{op} ({n['passed']})" for op, n in sorted(rows.items()) if set(n) == {"passed"}]
    head = TABLE.read_text().partition("<!-- generated -->")[0]
    lines = [
        f"{head}<!-- generated -->",
        f"With onnx {onnx.__version__} at the default level, **{totals['passed']:,} of "
        f"{len(verdicts):,}** cases pass. {totals['refused']} are refused with an error, "
        f"{totals['random']} expect one particular random generator, and {totals['wrong']} differ.",
        "",
        "| Operator | Passed | Refused | Random | Differ | Why refused |",
        "|---|--:|--:|--:|--:|---|",
        *(
            f"| {op} | {n['passed']} | {n['refused']} | {n['random']} | {n['wrong']} | "
            f"{'; '.join(sorted(causes[op]))} |"
            for op, n in sorted(rows.items())
            if set(n) != {"passed"}
        ),
        "",
        "Every case passes for these operators. The number of cases is in brackets.",
        "",
        ", ".join(complete) + ".",
    ]
    TABLE.write_text("\n".join(lines) + "\n")


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("pattern", nargs="?", default="")
    parser.add_argument("--record", action="store_true")
    parser.add_argument("--jobs", type=int, default=os.cpu_count())
    arguments = parser.parse_args()
    os.environ["NNOPT_CACHE_SIZE"] = "0"
    if arguments.record and arguments.pattern:
        parser.error("--record needs all the cases")
    with warnings.catch_warnings():
        warnings.simplefilter("ignore")
        cases = collect_testcases(None)
    CASES.update({case.name: case for case in cases if re.search(arguments.pattern, case.name)})
    warnings.filterwarnings("error", "internal error")
    with ProcessPoolExecutor(arguments.jobs, get_context("fork")) as pool:
        verdicts = dict(zip(CASES, pool.map(judge, CASES, chunksize=4), strict=True))

    misses = {
        name: verdict for name, (verdict, _) in sorted(verdicts.items()) if verdict != "passed"
    }
    if arguments.record:
        MISSES.write_text("".join(f"{name} {verdict}\n" for name, verdict in misses.items()))
        write_table(verdicts)
    known = dict(line.split() for line in MISSES.read_text().splitlines())
    new = [name for name, verdict in misses.items() if known.get(name) != verdict]
    for name in misses if arguments.pattern else new:
        print(f"{name}: {verdicts[name][0]}: {verdicts[name][1][:400]}")
    counts = collections.Counter(verdict for verdict, _ in verdicts.values())
    print(f"ONNX node cases: {dict(counts)}; {len(new)} new misses")
    return bool(new)


if __name__ == "__main__":
    sys.exit(main())
