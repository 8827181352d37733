"""Two steps under `Fit` beside eager, for each architecture in transformers: python -m benchmarks.architectures

Each runs in a process of its own. The exit status is 1 if one is wrong or crashes, or if under 95% match.
"""

import argparse
import collections
import concurrent.futures
import copy
import multiprocessing
import sys
import warnings

import thunder
import torch
import transformers as hf

from benchmarks.tiny import KINDS, trainable
from tracefit import Fit, TracefitError
from tracefit.errors import InternalError

SECONDS, LEAST_SHARE = 240, 0.95
MATCHES, REFUSED, WRONG, CRASHED, UNTRAINED = "matches", "refused", "wrong", "crashed", "not trained by eager"


def two_steps(model, batches):
    optimizer, seen = torch.optim.SGD(model.parameters(), lr=0.01, momentum=0.9), []
    for seed, batch in enumerate(batches):
        torch.manual_seed(seed)
        (loss := model(**batch).loss).backward()
        gradients = {name: None if x.grad is None else x.grad.clone() for name, x in model.named_parameters()}
        seen.append({"loss": loss.detach(), "gradients": gradients})
        optimizer.step()
        optimizer.zero_grad()
    return seen, dict(model.state_dict())


def outcome(kind, name):
    try:
        model, batches = trainable(kind, name)
        expected = two_steps(copy.deepcopy(model), batches)
    except Exception as error:
        return UNTRAINED, f"{type(error).__name__}: {error}"
    try:
        with warnings.catch_warnings(record=True) as caught:
            warnings.simplefilter("always")
            actual = two_steps(thunder.jit(model, transforms=[Fit("2GiB")]), batches)
    except Exception as error:
        is_refusal = isinstance(error, TracefitError) and not isinstance(error, InternalError)
        return (REFUSED, str(error)) if is_refusal else (CRASHED, f"{type(error).__name__}: {error}")
    try:
        torch.testing.assert_close(actual, expected, rtol=1e-3, atol=1e-5, equal_nan=True)
    except (AssertionError, TypeError) as error:
        return WRONG, str(error)
    notes = ["with images"] * ("pixel_values" in batches[0])
    return MATCHES, "; ".join([*notes, *(str(x.message) for x in caught if "tracefit" in x.filename)])


def _report(kind, name, sender):
    torch.set_num_threads(1)
    hf.logging.set_verbosity_error()
    warnings.simplefilter("ignore")
    sender.send(outcome(kind, name))


def in_own_process(context, kind, name):
    receiver, sender = context.Pipe(duplex=False)
    process = context.Process(target=_report, args=(kind, name, sender))
    process.start()
    sender.close()
    try:
        return receiver.recv() if receiver.poll(SECONDS) else (CRASHED, f"No answer in {SECONDS} s.")
    except EOFError:
        return CRASHED, "Its process died."
    finally:
        process.kill()
        process.join()


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("names", nargs="*", help="model types; by default, all")
    parser.add_argument("--jobs", type=int, default=multiprocessing.cpu_count())
    options = parser.parse_args()
    classes = {cls: (kind, name) for kind, (_, names) in KINDS.items() for name, cls in names.items()}
    cases = [(kind, name) for kind, name in classes.values() if name in (options.names or [name])]
    if unknown := set(options.names).difference(name for _, name in cases):
        parser.error(f"transformers has no such architecture: {', '.join(sorted(unknown))}")
    context, names = multiprocessing.get_context("forkserver"), collections.defaultdict(list)
    context.set_forkserver_preload(
        ["benchmarks.tiny", "torch._dynamo", "transformers.modeling_utils", "tracefit.runtime.setup"]
    )
    with concurrent.futures.ThreadPoolExecutor(options.jobs) as pool:
        results = pool.map(lambda case: in_own_process(context, *case), cases)
        for (kind, name), (result, detail) in zip(cases, results, strict=True):
            names[result].append(name)
            print(f"{kind:11}{name:32}{result:22}{' '.join(detail.split())[:400]}", flush=True)
    trained = len(cases) - len(names[UNTRAINED])
    print(f"\ntransformers {hf.__version__}: eager trains {trained} of {len(cases)}, and {len(names[MATCHES])} match.")
    for result in (REFUSED, WRONG, CRASHED):
        print(f"{result}: {', '.join(names[result]) or 'none'}")
    sys.exit(bool(names[WRONG] or names[CRASHED]) or len(names[MATCHES]) < LEAST_SHARE * trained)


if __name__ == "__main__":
    main()
