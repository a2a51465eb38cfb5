"""Runs a model's method between a scan and its verdict."""

from collections.abc import AsyncGenerator, Awaitable, Callable, Generator
from types import AsyncGeneratorType, CoroutineType, FunctionType, GeneratorType
from typing import TYPE_CHECKING, Any, NoReturn

from .._core.report import IntegrityError
from .dynamo import keep_out_of_graphs, run_eagerly
from .steps import Arguments, Steps

if TYPE_CHECKING:
    from .guard import Guard

Method = Callable[..., Any]

_FORWARDS = ("forward", "_old_forward", "forward_features")
_DEFERRED = (GeneratorType, CoroutineType, AsyncGeneratorType)


def entry_point(guard: "Guard", name: str, original: Method) -> Method:
    """`original` with a scan ahead of it. If it returns work for later, that is scanned for too."""
    thread = guard._thread
    begin, finish = keep_out_of_graphs(guard._begin), keep_out_of_graphs(guard._finish)
    defer, prepare = keep_out_of_graphs(_defer), keep_out_of_graphs(_prepare)
    is_forward = name in _FORWARDS
    # torch.compile keeps a few graphs for each code object, so each method needs its own.
    call = FunctionType(_call.__code__.replace(), globals())

    @run_eagerly
    def guarded(*args: Any, **kwargs: Any) -> Any:
        # torch.compile follows this test, so a nested entry point does not break its graph.
        if thread.inside:
            if thread.steps is None or not is_forward:
                return call(original, args, kwargs)
            begin_step, finish_step = thread.steps
            begin_step(guard)
            try:
                return call(original, args, kwargs)
            finally:
                finish_step(guard)
        tries, interrupt, arguments, steps = 1, None, None, None
        if guard._settings.recheck or guard._settings.every_step:
            arguments, steps = prepare(guard, is_forward, args, kwargs)
        while (forward := begin()) is not None:
            try:
                try:
                    thread.inside = True
                    if steps is None:
                        result = call(original, args, kwargs)
                    else:
                        with steps.counted():
                            result = call(original, args, kwargs)
                        if name == "generate" and type(result) not in _DEFERRED:
                            steps.check()
                    return defer(guard, result) if type(result) in _DEFERRED else result
                except (KeyboardInterrupt, SystemExit) as caught:
                    interrupt = caught
                    raise
                finally:
                    thread.inside = False
                    # Also if the forward failed: damage may be why, and then that is the error.
                    finish(forward)
            except IntegrityError as error:
                if interrupt is not None:
                    raise interrupt from None
                if not (error.retryable and guard._settings.recheck and tries < 3):
                    raise
                if why := arguments and arguments.used_up():
                    text = f"{error}. This call is not run again, because {why}; start it afresh"
                    raise IntegrityError(text, error.damaged, retryable=True) from None
                tries += 1
        return call(original, args, kwargs)

    return guarded


def _prepare(
    guard: "Guard", is_forward: bool, args: tuple[Any, ...], kwargs: dict[str, Any]
) -> tuple[Arguments | None, Steps | None]:
    """What `recheck` and `every_step` need for one call."""
    settings = guard._settings
    arguments = Arguments(args, kwargs) if settings.recheck else None
    return arguments, Steps(guard) if settings.every_step and not is_forward else None


def _call(method: Method, args: tuple[Any, ...], kwargs: dict[str, Any]) -> Any:
    """Where torch.compile starts its graph. It would not start one in a forward of torch.nn."""
    return method(*args, **kwargs)


def _defer(guard: "Guard", work: Any) -> Any:
    if type(work) is GeneratorType:
        return _generate(guard, work)
    return _await(guard, work) if type(work) is CoroutineType else _stream(guard, work)


def _generate(guard: "Guard", inner: Generator[Any, Any, Any]) -> Generator[Any, Any, Any]:
    """Each step is a forward of its own, which cannot be run again."""
    resume: Method = inner.send
    sent = None
    while True:
        forward, was_inside = guard._begin(), guard._thread.inside
        try:
            guard._thread.inside = True
            item = resume(sent)
        except StopIteration as end:
            return end.value
        finally:
            guard._thread.inside = was_inside
            if forward is not None:
                guard._finish(forward)
        try:
            resume, sent = inner.send, (yield item)
        except GeneratorExit:
            inner.close()
            raise
        except BaseException as error:
            resume, sent = inner.throw, error


async def _await(guard: "Guard", work: Awaitable[Any]) -> Any:
    """One forward, which updates wait for even while it is suspended."""
    forward = guard._begin()
    try:
        return await work
    finally:
        if forward is not None:
            guard._finish(forward)


async def _stream(guard: "Guard", inner: AsyncGenerator[Any, Any]) -> AsyncGenerator[Any, Any]:
    resume: Method = inner.asend
    sent = None
    while True:
        try:
            item = await _await(guard, resume(sent))
        except StopAsyncIteration:
            return
        try:
            resume, sent = inner.asend, (yield item)
        except GeneratorExit:
            await inner.aclose()
            raise
        except BaseException as error:
            resume, sent = inner.athrow, error


def refuse_torchscript(how: str) -> NoReturn:
    """TorchScript would drop the guard without a word."""
    raise RuntimeError(
        f"a protected model cannot be {how}, because the result would not be guarded; "
        "call guard.detach() first, and protect the result"
    )
