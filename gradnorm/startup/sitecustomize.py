"""Brings gradnorm into each Python process under `gradnorm run`, once that process trains.

Any Python on the machine may run this, so it needs no gradnorm and no new syntax. It imports only
what the interpreter has built in, since the program may have modules of the same names.

    GRADNORM_RUN      "clip", "guard" and "adamw", with commas between them
    GRADNORM_DIR      the folder for the guard's logs
    GRADNORM_SUMMARY  the outermost process's id, and a folder in which the others leave summaries
"""

import atexit
import os
import sys

TYPE_CHECKING = False
if TYPE_CHECKING:
    from typing import Any

HERE = os.path.dirname(os.path.abspath(__file__))
NAME = "_gradnorm_startup"  # in sys.modules, until gradnorm has been brought in
NOTHING_GUARDED = "gradnorm guarded no optimizer step on this machine."
_RANKS = "RANK", "OMPI_COMM_WORLD_RANK", "PMI_RANK", "SLURM_PROCID"
_CLIPS = "clip_grad_norm_", "get_total_norm", "clip_grads_with_norm_", "clip_grad_value_"
_MOST_SUMMARIES = 4
_triggers: "list[tuple[Any, str, Any]]" = []  # an owner, its attribute, and what that was


def rank() -> int:
    """Return what the launcher says, which holds before and after any process group."""
    given = next(filter(None, map(os.environ.get, _RANKS)), "")
    return int(given) if given.isdigit() else 0


def options() -> "set[str]":
    return {each.strip() for each in os.environ.get("GRADNORM_RUN", "").lower().split(",")} - {""}


def _summary_folder() -> str:
    return os.environ.get("GRADNORM_SUMMARY", "").partition(":")[2]


def is_outermost() -> bool:
    return os.environ.get("GRADNORM_SUMMARY", "").partition(":")[0] == str(os.getpid())


def leave_summary(text: str) -> bool:
    """Hand this process's summary to the outermost one. Returns False if there is none here."""
    path = os.path.join(_summary_folder() or os.devnull, str(os.getpid()))
    try:
        with open(path, "w", encoding="utf-8", errors="replace") as file:
            file.write(text)
    except OSError:
        return False
    return True


def print_summaries() -> None:
    """Print what the processes have left, and remove it. Other ranks than 0 leave empty files."""
    folder, texts, is_guarding = _summary_folder(), [], "guard" in options()
    try:
        for name in sorted(os.listdir(folder), key=int):
            with open(os.path.join(folder, name), encoding="utf-8") as file:
                texts.append(file.read())
            os.remove(file.name)
        os.rmdir(folder)
    except OSError:
        return
    if not texts and not rank():
        no_calls = "0 calls reached gradnorm in this process"
        texts = [(NOTHING_GUARDED if is_guarding else no_calls) + "\n"]
    sys.stderr.write("".join([*filter(None, texts)][: _MOST_SUMMARIES if is_guarding else 1]))
    sys.stderr.flush()


def print_summaries_at_exit() -> None:
    atexit.register(lambda: print_summaries() if is_outermost() else None)  # a fork inherits this


def remove_triggers() -> None:
    sys.modules.pop(NAME, None)
    while _triggers:
        setattr(*_triggers.pop())


def _bring_in() -> None:
    """Importing gradnorm is enough: it finds this module, and installs itself."""
    from importlib.util import find_spec

    spec = find_spec("gradnorm")
    if spec and os.path.isdir(os.path.join(os.path.dirname(spec.origin or ""), "startup")):
        __import__("gradnorm.api")
    else:
        found = f"finds {spec.origin}" if spec else "fails"
        sys.stderr.write(f"gradnorm cannot reach {sys.executable}: `import gradnorm` {found}\n")
    remove_triggers()


def _set_triggers(torch: "Any") -> None:
    """Wait for the first optimizer, or the first clip. Importing gradnorm takes a while."""

    def on_first_call(owner: "Any", name: str) -> None:
        original = getattr(owner, name)

        def trigger(*args: "Any", **kwargs: "Any") -> "Any":
            if torch.compiler.is_dynamo_compiling():
                return original(*args, **kwargs)
            _bring_in()
            return getattr(owner, name)(*args, **kwargs)

        _triggers.append((owner, name, original))
        setattr(owner, name, trigger)

    if hasattr(getattr(torch, "compiler", None), "is_dynamo_compiling"):
        on_first_call(torch.optim.Optimizer, "_patch_step_function")
        for wrapper in (getattr(torch.nn.utils, name, None) for name in _CLIPS):
            for cell in getattr(wrapper, "__closure__", None) or ():
                if cell.cell_contents is wrapper.__wrapped__:  # type: ignore[union-attr]
                    on_first_call(cell, "cell_contents")


class _TorchFinder:
    """Sets the triggers when the program has imported torch, and leaves the rest to the others."""

    def find_spec(self, name: str, path: "Any" = None, target: "Any" = None) -> "Any":
        if name != "torch":
            return None
        others = (each for each in sys.meta_path if each is not self)
        spec: Any = next(filter(None, (each.find_spec(name, path) for each in others)), None)
        if not hasattr(getattr(spec, "loader", None), "get_source"):
            return spec

        def exec_module(module: "Any") -> None:
            vars(spec.loader).pop("exec_module", None)
            sys.meta_path[:] = [each for each in sys.meta_path if each is not self]
            theirs(module)
            _set_triggers(module)

        theirs, spec.loader.exec_module = spec.loader.exec_module, exec_module
        return spec


if __name__ == "sitecustomize":
    sys.path[:] = [folder for folder in sys.path if os.path.abspath(folder) != HERE]
    _this = sys.modules.pop(__name__)
    if options():
        sys.modules[NAME] = _this
        sys.meta_path.insert(0, _TorchFinder())
        print_summaries_at_exit()
    try:
        # Python runs only the first module of this name, and ignores the error if that is ours.
        __import__("sitecustomize")
    finally:  # that one may have put a finder of its own first, as tracers do
        sys.meta_path.sort(key=lambda each: not isinstance(each, _TorchFinder))
