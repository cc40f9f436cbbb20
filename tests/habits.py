"""Small programs as users write them. Each takes a compiler, and yields what it observes."""

import builtins
import collections
import contextlib
import copy
import ctypes
import enum
import functools
import importlib
import io
import os
import shutil
import signal
import sys
import tempfile
import threading
import time
import types
import warnings
from pathlib import Path

import kiln
import torch
from torch import nn

STEPS, CASES = range(6), {}


def case(scenario):
    CASES[scenario.__name__] = scenario
    return scenario


def ones(*sizes, grad=False):
    return torch.ones(sizes or 2, requires_grad=grad)


def outcome(f, *args):
    try:
        return f(*args)
    except Exception as error:
        return f"{type(error).__name__}"


def changing(f, change, *args):
    """Three calls, and then a change before each further one."""
    for k in STEPS:
        if k >= 3:
            change(k)
        yield f(*(args or [ones()]))


def module_from(source, **entries):
    module = types.ModuleType("made")
    vars(module).update(entries, torch=torch)
    exec(source, vars(module))
    return module


@case
def lru_cache_cleared(compile_):
    # The cached function reads a file, so its entries are the only state in the process.
    path = Path(tempfile.mkdtemp()) / "scale"
    path.write_text("2")
    scale = functools.lru_cache(lambda: float(path.read_text()))
    scale()

    def change(k):
        path.write_text(str(k)), scale.cache_clear(), scale()

    yield from changing(compile_(lambda x: x * scale()), change)


@case
def lru_cache_holds_a_dict(compile_):
    settings = functools.cache(lambda: {"scale": 2.0})
    settings()
    f = compile_(lambda x: x * settings()["scale"])
    yield from changing(f, lambda k: settings().update(scale=float(k)))


@case
def native_state_ctypes_value(compile_):
    scale = ctypes.c_double(2)
    yield from changing(compile_(lambda x: x * scale.value), lambda k: setattr(scale, "value", k))


@case
def computed_attribute_after_idle_change(compile_):
    config = types.SimpleNamespace(w_0=1.0, w_1=2.0, which=0)
    f = compile_(lambda x: x * getattr(config, f"w_{config.which}"))
    yield f(ones()), f(ones())
    config.w_1 = 3.0  # makes no difference yet
    yield f(ones()), f(ones())
    config.which = 1
    yield from changing(f, lambda k: setattr(config, "w_1", 10.0 * k))


@case
def computed_attribute_large(compile_):
    config, k = types.SimpleNamespace(table_0=[[1.0] for _ in range(30000)]), 0
    f = compile_(lambda x: x * getattr(config, f"table_{k}")[0][0])
    yield from changing(f, lambda n: vars(config)[f"table_{k}"][0].insert(0, float(n)))


@case
def computed_module_attribute(compile_):
    config = module_from("S_0 = 2.0")
    m = module_from("def f(x, k=0): return x * getattr(config, f'S_{k}')", config=config)
    yield from changing(compile_(m.f), lambda k: setattr(config, "S_0", float(k)))


@case
def module_attribute_read_by_a_helper(compile_):
    # No name is computed: the module is a global of one function, and an argument of another.
    config = module_from("SCALE = 2.0")
    source = "def read(c): return c.SCALE\ndef f(x): return x * read(config)"
    m = module_from(source, config=config)
    yield from changing(compile_(m.f), lambda k: setattr(config, "SCALE", float(k)))


def package_with(source):
    folder = Path(tempfile.mkdtemp())
    name = f"pkg_{folder.name}"
    (folder / name).mkdir()
    (folder / name / "__init__.py").write_text("")
    (folder / name / "config.py").write_text("SCALE = 2.0\n")
    (folder / name / "model.py").write_text(source.replace("PKG", name))
    sys.path.insert(0, str(folder))
    return [importlib.import_module(f"{name}.{part}") for part in ("config", "model")]


@case
def relative_import(compile_):
    config, model = package_with("def f(x):\n from .config import SCALE\n return x * SCALE")
    yield from changing(compile_(model.f), lambda k: setattr(config, "SCALE", float(k)))


@case
def patched_builtin(compile_):
    original = builtins.round
    try:

        def change(k):
            builtins.round = lambda *a: k if a == (2.25,) else original(*a)

        yield from changing(compile_(lambda x: x * round(2.25)), change)
    finally:
        builtins.round = original


@case
def ctypes_function(compile_):
    libc = ctypes.CDLL(None)
    rand = libc.rand
    libc.srand(1)
    f = compile_(lambda x: x * (rand() % 1000))
    yield from (f(ones()) for _ in STEPS)


@case
def builtin_called_by_native_code(compile_):
    f = compile_(lambda x: (list(map(print, ["step"])), x + 1)[1])
    with contextlib.redirect_stdout(io.StringIO()) as out:
        for _ in STEPS:
            f(ones())
    yield out.getvalue().count("step")


@case
def tensor_id(compile_):
    a, b = ones(), ones()
    scales = {id(a): 2.0, id(b): 3.0}
    f = compile_(lambda x: x * scales[id(x)])
    yield from (f(x) for x in (a, a, a, b, a, b))


@case
def tensor_is_leaf(compile_):
    f = compile_(lambda x: x * (2 if x.is_leaf else 3))
    for k in STEPS:
        y = f(ones(grad=True) if k < 3 else ones(grad=True) * 1)
        y.sum().backward()
        yield y


def reversal(state):
    class Reverse(torch.autograd.Function):
        @staticmethod
        def forward(ctx, x):
            return x * 1

        @staticmethod
        def backward(ctx, g):
            return g * state["scale"]

    return Reverse


@case
def custom_backward_state_set_after_forward(compile_):
    state = {"scale": 1.0}
    Reverse = reversal(state)
    f = compile_(lambda x: Reverse.apply(x))
    for k in STEPS:
        state["scale"], x = 1.0, ones(grad=True)
        y = f(x)
        state["scale"] = 1.0 if k < 3 else -5.0
        y.sum().backward()
        yield x.grad


def warns(x):
    warnings.warn("careful", stacklevel=1)
    return x + 1


@case
def warning_each_call(compile_):
    f = compile_(warns)
    with warnings.catch_warnings(record=True) as seen:
        warnings.simplefilter("always")
        for _ in STEPS:
            f(ones())
    yield len(seen)


def custom_op(body):
    def typed(x: torch.Tensor) -> torch.Tensor:
        return body(x)

    op = torch.library.custom_op(f"faults::op{time.monotonic_ns()}", typed, mutates_args=())
    op.register_autograd(lambda ctx, g: g * 2)
    return op


@case
def custom_op_under_autocast(compile_):
    op = custom_op(lambda x: x @ x)
    f, x = compile_(lambda x: op(x) + 1), torch.randn(4, 4)
    for _ in STEPS:
        with torch.autocast("cpu"):
            y = f(x)
        yield y


@case
def custom_op_run_twice(compile_):
    calls = []
    op = custom_op(lambda x: (calls.append(1), x * 2)[1])
    f = compile_(lambda x: (op(x).sin(), x.cos()))
    for k in STEPS:
        f(ones(grad=True))[1 if k >= 3 else 0].sum().backward()
        yield len(calls)


@case
def new_kind_of_backward_after_a_write(compile_):
    f = compile_(lambda x, b: (x * 2 + b, x * 3 + b))
    for k in STEPS:
        x, b = ones(grad=True), ones()
        y = f(x, b)[1 if k >= 3 else 0]
        b.zero_()  # no gradient needs it
        yield outcome(y.sum().backward), x.grad


@case
def matrix_rank_out(compile_):
    f = compile_(lambda x, out: torch.linalg.matrix_rank(x, out=out))
    for _ in STEPS:
        out = torch.tensor(-1)
        f(torch.eye(3), out)
        yield out


@case
def addbmm_that_resizes(compile_):
    f = compile_(lambda c, a: c.addbmm_(a, a))
    with warnings.catch_warnings():
        warnings.simplefilter("ignore")
        for _ in STEPS:
            c = ones(1)
            yield outcome(f, c, ones(2, 3, 3)), c


def overwritten_package(compile_, old, new):
    folder, x = Path(tempfile.mkdtemp()), ones(1, old.in_features)
    for name, module in (("old", old), ("new", new)):
        kiln.export(module, (x,), path=folder / name)
    f = kiln.load(folder / "old") if compile_ is kiln.compile else old
    yield from changing(f, lambda k: shutil.copy(folder / "new", folder / "old"), x)


@case
def loaded_package_overwritten(compile_):
    yield from overwritten_package(compile_, nn.Linear(64, 64), nn.Linear(64, 64))


@case
def loaded_package_overwritten_by_a_smaller_one(compile_):
    yield from overwritten_package(compile_, nn.Linear(512, 512), nn.Linear(512, 2))


@case
def argument_after_an_error(compile_):
    f, total = compile_(lambda t, i: t.add_(1)[i]), ones()
    for k in STEPS:
        yield isinstance(outcome(f, total, torch.tensor([9 if k == 3 else 0])), str), total


@case
def unused_draw_at_changing_sizes(compile_):
    f = compile_(lambda x: (torch.rand(3), x + torch.rand(1))[1])
    yield from (f(ones(k + 2)) for k in STEPS)


@case
def unused_result_gradient_at_changing_sizes(compile_):
    w = ones(1, grad=True)
    f = compile_(lambda x: (x * 2, x * w))
    for k in STEPS:
        f(ones(k + 2, grad=True))[0].sum().backward()
        yield w.grad


@case
def second_derivative_at_changing_sizes(compile_):
    f = compile_(lambda x: (x**3).sum())
    for k in STEPS:
        x = ones(k + 2, grad=True)
        y = f(x)
        [g] = torch.autograd.grad(y, x, create_graph=k > 3)
        yield outcome(torch.autograd.grad, g.sum(), x) if k > 3 else g


def reads_a_global(first):
    return module_from(
        "S = 2.0\ndef scale(x): return x * S\ndef f(x):\n first()\n return scale(x)", first=first
    )


@case
def profile_hook_set_inside_the_call(compile_):
    m = module_from(
        "import sys\nS = 2.0\ndef scale(x): return x * S\ndef f(x):\n old = sys.getprofile()\n"
        " sys.setprofile(lambda *a: None)\n y = scale(x)\n sys.setprofile(old)\n return y"
    )
    yield from changing(compile_(m.f), lambda k: setattr(m, "S", float(k)))


@case
def recorded_at_a_pdb_prompt(compile_):
    import pdb

    m = reads_a_global(lambda: None)
    f = compile_(m.f)
    commands = io.StringIO("p f(torch.ones(2))\ncontinue\n")
    debugger = pdb.Pdb(stdin=commands, stdout=io.StringIO(), nosigint=True, readrc=False)
    debugger.run("pass", {"f": f, "torch": torch})
    yield from changing(f, lambda k: setattr(m, "S", float(k)))


@case
def pybind_method_with_an_effect(compile_):
    store = torch.distributed.HashStore()
    f = compile_(lambda x: (store.add("calls", 1), x + 1)[1])
    for _ in STEPS:
        f(ones())
    yield store.add("calls", 0)


@case
def mkldnn_flags_inside_the_call(compile_):
    # A custom op shows which setting its kernel runs under.
    op = custom_op(lambda x: x * float(torch.backends.mkldnn.enabled))

    def f(x):
        with torch.backends.mkldnn.flags(enabled=False):
            return op(x)

    f = compile_(f)
    yield from (f(ones()) for _ in STEPS)


@case
def matmul_precision_inside_the_call(compile_):
    op = custom_op(lambda x: x * float(torch.get_float32_matmul_precision() == "highest"))

    def f(x):
        torch.set_float32_matmul_precision("highest")
        try:
            return op(x)
        finally:
            torch.set_float32_matmul_precision("medium")

    torch.set_float32_matmul_precision("medium")
    f = compile_(f)
    yield from (f(ones()) for _ in STEPS)


@case
def flush_denormal_inside_the_call(compile_):
    def f(x):
        torch.set_flush_denormal(True)
        y = x * 0.5
        torch.set_flush_denormal(False)
        return y

    f = compile_(f)
    yield from (f(ones() * 1e-39)[0].item() for _ in STEPS)


@contextlib.contextmanager
def in_float64():
    torch.set_default_dtype(torch.float64)
    try:
        yield
    finally:
        torch.set_default_dtype(torch.float32)


@case
def default_dtype_inside_the_call(compile_):
    f = compile_(in_float64()(lambda i: (i / 3 + torch.ones(2), torch.rand(2), i.sin())))
    yield from ([y.tolist() for y in f(torch.tensor([1, 2]))[:2]] for _ in STEPS)


@case
def determinism_inside_the_call(compile_):
    def f(x, i):
        torch.use_deterministic_algorithms(True)
        try:
            return x.clone().put_(i, x)
        except RuntimeError:
            return x * 7
        finally:
            torch.use_deterministic_algorithms(False)

    f = compile_(f)
    yield from (f(ones(), torch.tensor([0, 0])) for _ in STEPS)


@case
def unguarded_setting_left_changed(compile_):
    f, x = compile_(lambda x: (torch.set_flush_denormal(True), x + 1)[1]), ones() * 1e-39
    for _ in STEPS:
        f(ones())
        y = x * 0.5
        torch.set_flush_denormal(False)
        yield y[0].item()


@case
def setting_assigned_its_present_value(compile_):
    # The first call finds it as it leaves it. Pointwise programs do not guard it.
    def f(x):
        torch.set_float32_matmul_precision("highest")
        return x + 1

    torch.set_float32_matmul_precision("highest")
    f = compile_(f)
    for k in STEPS:
        torch.backends.mkldnn.matmul.fp32_precision = "ieee" if k < 3 else "bf16"
        f(ones())
        yield torch.backends.mkldnn.matmul.fp32_precision


@case
def setting_read_by_a_pointwise_function(compile_):
    torch.backends.mkldnn.enabled = True
    f = compile_(lambda x: x * (2 if torch.backends.mkldnn.enabled else 3))
    yield from changing(f, lambda k: setattr(torch.backends.mkldnn, "enabled", False))


def in_a_child(work):
    if (pid := os.fork()) == 0:
        signal.alarm(10)
        work()
        os._exit(0)
    code = os.waitstatus_to_exitcode(os.waitpid(pid, 0)[1])
    return "hangs" if code == -signal.SIGALRM else code


@case
def forked_child(compile_):
    torch.set_num_threads(2)
    f, x = compile_(lambda x: (x * 2 + 1) / (x * x + 3) * x - x), ones(30000)
    for _ in STEPS:
        f(x)
    yield in_a_child(lambda: f(x))


@case
def thread_identity(compile_):
    main, seen = threading.get_ident(), []
    f = compile_(lambda x: x * (2 if threading.get_ident() == main else 3))
    yield f(ones()), f(ones())
    thread = threading.Thread(target=lambda: seen.append(f(ones())))
    thread.start(), thread.join()
    yield seen


@case
def enum_member_attribute(compile_):
    Mode = enum.Enum("Mode", "FAST SLOW")
    Mode.FAST.scale, mode = 2.0, Mode.FAST
    yield from changing(
        compile_(lambda x: x * mode.scale), lambda k: setattr(mode, "scale", float(k))
    )


@case
def attribute_of_a_decorated_function(compile_):
    @compile_
    def f(x):
        return x * f.scale

    f.scale = 2.0
    yield from changing(f, lambda k: setattr(f, "scale", float(k)))


@case
def attribute_of_an_ordered_dict(compile_):
    import collections

    config = collections.OrderedDict()
    config.scale = 2.0
    yield from changing(
        compile_(lambda x: x * config.scale), lambda k: setattr(config, "scale", float(k))
    )


@case
def module_attribute_added_later(compile_):
    config = module_from("")
    m = module_from("def f(x): return x * getattr(config, 'SCALE', 2.0)", config=config)
    yield from changing(compile_(m.f), lambda k: setattr(config, "SCALE", float(k)))


@case
def module_imported_later(compile_):
    sys.modules.pop("an_extra", None)
    f = compile_(lambda x: x * (3 if "an_extra" in sys.modules else 2))
    yield from changing(f, lambda k: sys.modules.update(an_extra=types.ModuleType("an_extra")))


@case
def native_iterator_in_a_for_loop(compile_):
    import itertools

    scales = itertools.cycle([1.0, 2.0, 3.0])

    def f(x):
        for scale in scales:
            return x * scale

    f = compile_(f)
    yield from (f(ones()) for _ in STEPS)


@case
def tensor_tolist_through_map(compile_):
    f = compile_(lambda x: x * sum(next(map(torch.Tensor.tolist, [x]))))
    yield from (f(ones() * k) for k in STEPS)


@case
def tensor_as_split_points(compile_):
    f = compile_(lambda x, at: torch.tensor_split(x, at)[0].sum())
    yield from (f(ones(9), torch.tensor([1 + k // 3])) for k in STEPS)


@case
def packed_sequence_as_argument(compile_):
    rnn, x = nn.GRU(2, 2).requires_grad_(False), torch.randn(4, 3, 2)
    f = compile_(lambda packed: rnn(packed)[1].flatten()[-3:])
    pack = nn.utils.rnn.pack_padded_sequence
    yield from (f(pack(x, [4, 3, 1] if k < 3 else [4, 2, 2])) for k in STEPS)


@case
def tensor_version(compile_):
    x = ones()
    yield from changing(compile_(lambda x: x * (x._version + 1)), lambda k: x.add_(0), x)


@case
def lock_tried(compile_):
    lock = threading.Lock()

    def f(x):
        if not lock.acquire(blocking=False):
            return x * 3
        lock.release()
        return x * 2

    yield from changing(compile_(f), lambda k: lock.acquire(blocking=False))


@case
def exception_caught_inside_after_a_write(compile_):
    def f(count, x):
        count += 1
        try:
            return torch.linalg.cholesky(x)
        except torch.linalg.LinAlgError:
            return x * 0

    f, count = compile_(f), ones()
    yield from ((outcome(f, count, torch.eye(2) * (-1 if k == 3 else 1)), count) for k in STEPS)


@case
def gradient_of_a_result_beside_its_successor(compile_):
    w = ones(grad=True)
    f = compile_(lambda x: (h := x * w, (h * h).sum()))
    for _ in STEPS:
        hidden, loss = f(ones())
        yield outcome(torch.autograd.grad, loss, hidden)


@case
def retain_grad_on_a_result(compile_):
    w = ones(grad=True)
    f = compile_(lambda x: (h := x * w, (h * h).sum()))
    for _ in STEPS:
        hidden, loss = f(ones())
        hidden.retain_grad()
        loss.backward()
        yield hidden.grad


@case
def hook_on_a_result(compile_):
    w = ones(grad=True)
    f = compile_(lambda x: (h := x * w, (h * h).sum()))
    for _ in STEPS:
        w.grad, (hidden, loss) = None, f(ones())
        hidden.register_hook(lambda g: None if g is None else g * 10)
        loss.backward()
        yield w.grad


@case
def encoder_padding_mask(compile_):
    layer = nn.TransformerEncoderLayer(8, 2, 8, batch_first=True)
    f, x = compile_(nn.TransformerEncoder(layer, 1).eval()), torch.randn(2, 4, 8)
    for k in STEPS:
        with torch.no_grad():
            y = f(x, src_key_padding_mask=torch.arange(4) >= torch.tensor([[4], [3 - k // 3]]))
        yield y


def fills_an_expanded_view(x):
    return x.expand(2, 2, 3)[..., 1:].select(1, -1).fill_(3).sigmoid()


@case
def fill_of_an_expanded_view(compile_):
    f = compile_(fills_an_expanded_view)
    for _ in STEPS:
        x = torch.zeros(2, 3)
        yield f(x), x


@case
def parameter_made_inside_the_call(compile_):
    model = nn.Sequential(nn.Linear(2, 2), nn.LeakyReLU())
    nn.init.constant_(model[0].weight, -1.0)
    nn.init.zeros_(model[0].bias)
    f = compile_(lambda x: copy.deepcopy(model)(x).detach() * nn.Parameter(x, False))
    yield from changing(f, lambda k: setattr(model[1], "negative_slope", k))


@case
def lazy_layers_used_and_unused(compile_):
    layers = nn.ModuleList([nn.LazyLinear(2), nn.LazyLinear(3)])
    f = compile_(lambda x: layers[0](x).tanh().detach())
    torch.manual_seed(0)
    for _ in STEPS:
        yield f(ones())


@case
def first_attribute_and_first_member(compile_):
    table, seen = collections.OrderedDict(), set()
    f = compile_(lambda x: x * getattr(table, "gain", 1) + len(seen))
    yield from changing(f, lambda k: setattr(table, "gain", k) if k % 2 else seen.add(k))


@case
def module_of_an_exported_program(compile_):
    model = torch.export.export(nn.Sequential(nn.Linear(2, 2), nn.Tanh()), (ones(),)).module()
    for parameter in model.requires_grad_(False).parameters():
        parameter.fill_(0.1)
    yield from changing(compile_(model), lambda k: model.get_parameter("0.bias").fill_(k))


@case
def imports_probed_only_on_a_miss(compile_):
    gains, names = {}, ["math", "kiln_absent"]

    def gain():
        if "known" in gains:
            return gains["known"]
        return sum(name.lower() in sys.modules for name in names)

    def change(k):
        gains.clear()
        names.append("os" if k % 2 else "kiln_absent_too")

    gains["known"] = 7
    yield from changing(compile_(lambda x: x * gain()), change)


@case
def imports_probed_before_a_jump_back(compile_):
    def count(x):
        total, names = 0, ["kiln_probed"]
        while True:
            if not names:
                return x * total
            total += names.pop() in sys.modules

    try:
        yield from changing(compile_(count), lambda k: sys.modules.update(kiln_probed=types))
    finally:
        del sys.modules["kiln_probed"]


@case
def attention_kernel_chosen_inside(compile_):
    def attend(x):
        with nn.attention.sdpa_kernel(nn.attention.SDPBackend.MATH):
            return nn.functional.scaled_dot_product_attention(x, x, x).tanh()

    yield from changing(compile_(attend), lambda k: None, ones(1, 2, 2))
