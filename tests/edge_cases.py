"""Programs of kinds that compilers get wrong. Each gives a function and its calls' arguments."""

import torch
import torch.nn.functional as F
from torch.utils import checkpoint as ckpt

INF = float("inf")
CASES = {}


def case(raises_on_call=None):
    def register(build):
        CASES[build.__name__] = build, raises_on_call
        return build

    return register


def rnd(*shape, seed=0, dtype=torch.float32, grad=False):
    generator = torch.Generator().manual_seed(seed)
    return torch.randn(shape, generator=generator, dtype=dtype).requires_grad_(grad)


def long_row(values, dtype=torch.float32):
    """Repeats values to 67 elements, so that each meets both a vector loop and a scalar tail."""
    return torch.tensor(values, dtype=dtype).repeat(67)[:67].clone()


@case()
def delay_line_shift_keeps_its_snapshot():
    """A copy taken before an overlapping write holds the old values."""

    def f(history, newest):
        older = history[:-2].clone()
        history[2:] = older
        return history.sum(0) + newest

    return f, [(rnd(9, 20), rnd(20, seed=1))]


@case()
def neutral_arithmetic_returns_new_storage():
    """Scaling by one or subtracting zero gives a new tensor, which the caller may overwrite."""

    def f(a, b):
        scaled, shifted = a * 1.0, b - 0
        torch._dynamo.graph_break()  # what follows stands for the caller
        scaled.fill_(7.0)
        shifted.neg_()
        return scaled, shifted

    return f, [(rnd(3, 5), rnd(6, seed=1))]


@case()
def gappy_input_keeps_its_layout_after_mutation():
    """Updating a stepped input in place does not change what a later as_strided reads."""

    def f(v):
        v.mul_(-2)
        return v.as_strided((4,), (3,)).clone()

    return f, [(torch.arange(1.0, 25.0)[::3],)]


@case()
def binary_ops_follow_first_operand_layout():
    """With a column-major first operand, these results are column-major too."""

    def f(col, row):
        return col.copysign(row), col // (row.abs() + 0.5)

    return f, [(rnd(7, 3).t(), rnd(3, 7, seed=1))]


@case()
def float_floor_divide_just_below_an_integer():
    """A quotient slightly under a whole number floors downward, even if a / b rounds up to it."""

    def f(value, width):
        return value // width, value % width

    v, w = [2.0, 3.0, 4.0, -2.0, 7.0], [0.2, 0.1, 0.4, 0.2, -0.1]
    return f, [(long_row(v, d), long_row(w, d)) for d in (torch.float32, torch.float64)]


@case()
def narrow_ints_wrap_before_widening():
    """8-bit arithmetic wraps at 8 bits even when the next op widens it."""

    def f(u, s):
        return (u * 3 + u).to(torch.int32), (s - 100).long()

    return f, [
        (long_row([200, 64, 255, 1], torch.uint8), long_row([-100, 127, -29, 0], torch.int8)),
        (torch.tensor(99, dtype=torch.uint8), torch.tensor(-90, dtype=torch.int8)),
    ]


@case()
def shift_counts_at_and_past_the_word_width():
    """Oversized shifts empty the word (or fill it with the sign); the count is not taken modulo."""

    def f(word, count):
        return word << count, word >> count

    return f, [
        (long_row([5, -5, 77], torch.int32), long_row([0, 31, 32, 33, 70], torch.int32)),
        (torch.tensor(-12345), torch.tensor(65)),
    ]


@case()
def adding_positive_zero_clears_negative_zero():
    """-0.0 + 0.0 is +0.0, so that addition cannot be dropped."""

    def f(x):
        z = x.trunc()
        cleared = z + torch.zeros_like(x)
        return z.signbit(), cleared.signbit(), 2.0 / cleared

    return f, [(long_row([-0.25, 0.25, -0.0, -3.5]),)]


@case()
def constant_subgraph_that_evaluates_to_nan():
    """A NaN that arises from constants alone compiles and propagates."""

    def f(x):
        undefined = torch.full((4, 3), 0.5).log().acosh()
        return undefined.softmax(1), torch.maximum(x, undefined), torch.fmax(x, undefined)

    return f, [(rnd(4, 3),)]


@case()
def half_overflow_is_seen_by_later_ops():
    """A float16 product that overflows is infinite for every consumer, not only when stored."""

    def f(a, b):
        product = a * b
        ok = product.isfinite()
        return product, ok, product.masked_fill(~ok, -1.0)

    return f, [(long_row([512, -700, 3], torch.half), long_row([256, 128], torch.half))]


@case()
def python_modulus_is_rounded_to_the_tensor_dtype():
    """For 16-bit floats on CPU the divisor is rounded first, so exact multiples leave zero."""

    def f(x):
        return x % 0.3, x.fmod(0.3)

    return f, [(long_row([0.3, -0.3, 0.6, -1.2, 1.0], d),) for d in (torch.bfloat16, torch.half)]


@case()
def argmax_picks_first_nan_then_first_tie():
    """NaN beats every number, and among equals the lowest index wins."""

    def f(x):
        y = x.sqrt()
        return y.argmax(1), y.argmin(1), y.max(1).indices

    x = torch.ones(4, 35)
    x[0, 0] = -1.0
    x[1, 18] = x[1, 33] = -1.0
    x[1, 2] = INF
    x[2, 7] = x[2, 16] = x[2, 34] = 4.0
    return f, [(x,)]


@case()
def cat_ignores_a_rank_one_empty_placeholder():
    """A shape-(0,) operand is skipped whatever the other ranks are, with a negative dim too."""

    def f(past, fresh):
        joined = torch.cat((past, fresh), -3)
        return joined, joined.sum(-3)

    return f, [(torch.zeros(0), rnd(2, n, 3, 5)) for n in (0, 4)]


@case()
def augmented_assignment_with_repeated_rows():
    """The right side is read in full first, so a row named three times is updated once."""

    def f(table):
        rows = [1, 1, 1]
        table[rows] *= table[rows]
        return table + 1

    return f, [(rnd(2, 5) + 3,)]


@case()
def negative_indices_count_from_the_end():
    """Negative indices wrap whether they are literals or arrive in a tensor."""

    def f(x, picks):
        return x[:, [-2]] * 2, x[..., picks]

    return f, [(rnd(2, 6, 18), torch.tensor([-1, 0, -18, 17, -5]))]


@case(raises_on_call=1)
def raises_index_add_negative_index():
    """index_add does not wrap: the second call must raise."""

    def f(acc, rows, delta):
        return acc.index_add(0, rows, delta).tanh()

    return f, [(rnd(5, 2), torch.tensor(r), rnd(3, 2, seed=1)) for r in ([4, 1, 1], [4, -2, 1])]


@case()
def std_at_extreme_scales_and_offsets():
    """float32 std neither underflows, overflows nor cancels where CPU eager does not."""

    def f(x, unit):
        spread = x.std(-1)
        return spread, spread.detach() / unit

    base = rnd(3, 200)
    return f, [
        ((base * 1e-27).requires_grad_(), torch.tensor(1e-27)),
        ((base * 1e25).requires_grad_(), torch.tensor(1e25)),
        (base + 3e5, torch.tensor(1.0)),
    ]


@case()
def avg_pool_gradient_of_overhanging_window():
    """Backward divides a clipped ceil_mode window by the same count as forward."""

    def f(img):
        return F.avg_pool2d(img, (4, 3), stride=(3, 2), ceil_mode=True)

    return f, [(rnd(1, 2, 9, 8, grad=True),)]


@case()
def reflect_pad_gradient_with_a_cropped_side():
    """Reflection on some edges and cropping on others sends gradient to the right pixels."""

    def f(img):
        return F.pad(img, (2, -2, -1, 3), mode="reflect").square()

    return f, [(rnd(1, 2, 6, 7, grad=True),)]


@case()
def symbolic_length_times_a_fraction():
    """A symbolic size times a float scale floors as the same product does in doubles."""

    def f(wave):
        return F.interpolate(wave, scale_factor=1 / 300, mode="nearest")

    return f, [(rnd(1, 2, 300 * frames),) for frames in (5, 9, 11, 18, 99)]


@case()
def changing_python_float_is_never_stale():
    """Each call uses its own float argument, forward and backward."""

    def f(x, cap):
        return x.clamp(-cap, cap) * x.sigmoid()

    return f, [(rnd(4, 9, grad=True), cap) for cap in (0.2, 0.6, 1.1, 0.4)]


@case()
def columns_of_nonzero_drive_a_scatter():
    """Each column of nonzero's result is read with its real strides, for any number of hits."""

    def f(tokens, vocab):
        hits = (tokens[:, None] == vocab).nonzero()
        ids = torch.full_like(tokens, -1)
        ids[hits[:, 0]] = hits[:, 1]
        return ids

    batches = ([40, 11, 20, 20, 90], [1, 2, 3, 4, 5], [1, 2, 30, 4, 5])
    return f, [(torch.tensor(t), torch.tensor([90, 20, 30, 40])) for t in batches]


@case()
def custom_op_reads_a_copy_of_what_it_writes():
    """A copy handed to a mutating op stays separate from the buffer that the op writes."""

    @torch.library.custom_op("reports::overwrite_with_triple", mutates_args=("target",))
    def overwrite_with_triple(target: torch.Tensor, source: torch.Tensor) -> None:
        target.zero_()
        target.add_(source, alpha=3)

    def f(state):
        overwrite_with_triple(state, state.clone())
        return state - 1

    return f, [(rnd(11),)]


@case()
def function_given_one_tensor_in_two_slots():
    """The gradients returned for both slots are summed into the shared input."""

    class Damped(torch.autograd.Function):
        @staticmethod
        def forward(ctx, amplitude, rate):
            decay = (-rate).exp()
            ctx.save_for_backward(amplitude, decay)
            return amplitude * decay

        @staticmethod
        def backward(ctx, g):
            amplitude, decay = ctx.saved_tensors
            return g * decay, -g * amplitude * decay

    def f(t):
        return Damped.apply(t, t)

    return f, [(rnd(7, grad=True),)]


@case()
def function_forward_finishes_its_result_in_place():
    """In-place steps on forward's own temporary do not cut the result off from backward."""

    class Affine(torch.autograd.Function):
        @staticmethod
        def forward(ctx, x, shift):
            result = x * 4
            result -= shift
            return result

        @staticmethod
        def backward(ctx, g):
            return g * 4, -g.sum(0)

    def f(x, shift):
        return Affine.apply(x, shift).sin()

    return f, [(rnd(3, 5, grad=True), rnd(5, seed=1, grad=True))]


@case()
def per_sample_hessians():
    """vmap over forward-over-reverse differentiation compiles and matches."""

    def energy(p):
        return p.logsumexp(0) + p[0] * p[-1] ** 2

    def f(points):
        return torch.func.vmap(torch.func.hessian(energy))(points)

    return f, [(rnd(4, 3),)]


@case()
def recomputed_dropout_replays_its_mask():
    """Backward draws the mask that forward drew: x.grad is zero exactly where the output is."""

    def block(x):
        return F.dropout(x.exp(), 0.4, training=True).square()

    def f(x):
        return ckpt.checkpoint(block, x, use_reentrant=False)

    return f, [(rnd(6, 16, grad=True),)]


@case()
def unused_draw_still_advances_the_generator():
    """Discarding a random tensor does not change the values of the next draw."""

    def f(x):
        torch.rand_like(x)
        return x + torch.rand_like(x)

    return f, [(rnd(10),)]


@case()
def complex_constant_broadcast_is_real_only():
    """Adding a broadcast complex constant with no imaginary part leaves imaginary parts alone."""

    def f(z):
        return z + torch.full((z.shape[0], 1), 2.5, dtype=z.dtype)

    return f, [(rnd(3, 4, dtype=torch.complex64),)]


@case()
def full_precision_island_inside_autocast():
    """A matmul with autocast switched off stays float32 in backward too."""

    def f(x, body, router):
        with torch.autocast("cpu", dtype=torch.bfloat16):
            hidden = x @ body
            with torch.autocast("cpu", enabled=False):
                logits = x @ router
        return hidden, logits

    return f, [(rnd(5, 16), rnd(16, 8, seed=1, grad=True), rnd(16, 4, seed=2, grad=True))]
