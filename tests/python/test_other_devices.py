"""A device that Kiln has no code generator for."""

from harness import run_python


def test_runs_through_pytorch_with_one_warning():
    done = run_python("""
        import founding, kiln, second_device, torch

        def observe(function):
            torch.manual_seed(3)
            x, weight = (torch.randn(6, 6).to("toy").requires_grad_() for _ in range(2))
            result = function(x, weight)
            result.backward(result.detach())
            next_draws = torch.rand(2, device="toy"), torch.rand(2)
            return [t.cpu() for t in (result, x.grad, weight.grad, *next_draws)]

        def mixed(x, weight):
            return (x.cpu().exp() + 1).to("toy") * weight

        dropout = founding.checkpointed_dropout
        for function, functionalizes in [(dropout, False), (dropout, True), (mixed, False)]:
            torch.compiler.reset()
            with torch._functorch.config.patch(functionalize_rng_ops=functionalizes):
                compiled = torch.compile(function, backend="kiln", fullgraph=True)
                for _ in range(2):
                    torch.testing.assert_close(observe(compiled), observe(function))
        stats = kiln.stats()
        assert stats["compiled_runs"] == 2 and stats["kernel_steps"] == 2, stats
        assert "python.mul" in stats["fallbacks"]
    """)
    assert done.returncode == 0, done.stderr
    assert done.stderr.count("no code generator for toy") == 1
