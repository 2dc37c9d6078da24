"""Makes the software NPU play a card that differs from our sources."""

from vllm_ascend.sim import graphs


def wrapped(owner, name, fault):
    """`fault` takes the real function, then its arguments."""

    def inject(monkeypatch):
        real = getattr(owner, name)
        monkeypatch.setattr(owner, name, lambda *args, **kw: fault(real, *args, **kw))

    return inject


def lose_updates(real, stream):
    group, replacements = graphs._update
    replacements[:] = group.tasks
    real(stream)
