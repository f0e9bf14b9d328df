"""Run stages one after another, in one process and under one lock. run_all.sh calls this.

python collection/in_turn.py "01_make_noisy.py 02_filter.py" blood 0.3 [options]
"""

import atexit
import gc
import runpy
import sys

from methods import METHODS
from support import ROOT, lock, options
from support.errors import one_line_errors


def main() -> None:
    scripts = sys.argv[1].split()
    words = ["--run-all", *sys.argv[2:]]
    args = options.parse(METHODS, 1, None, words)
    sys.path[0] = str(ROOT)  # as for a stage
    gc.set_threshold(100_000)  # loading torch makes many objects, and hardly any garbage
    atexit.register(gc.unfreeze)  # triton prints what is still frozen at the end as a leak
    with one_line_errors(1), lock.hold(args.work, create=args.may_create):
        lock.shared.add(args.work)
        for script in scripts:
            sys.argv = [str(ROOT / script), *words]
            runpy.run_path(sys.argv[0], run_name="__main__")
            gc.collect()  # a stage's images go before the next reads its own
            gc.freeze()  # what is left is libraries, which need not be searched again


if __name__ == "__main__":
    main()
