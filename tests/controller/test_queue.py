import asyncio

from triton_lora.controller.runtime.queue import Key, WorkQueue

A, B = Key("Kind", "default", "a"), Key("Kind", "default", "b")


def drive(story):
    """Runs `story(queue, started, release)`: each pass reports its key, then waits to be let go."""

    async def run():
        queue, started, release = WorkQueue(), asyncio.Queue(), asyncio.Queue()

        async def reconcile(key):
            started.put_nowait(key)
            if key == A:
                return await (await release.get())(queue)
            return None

        workers = asyncio.create_task(queue.run(reconcile))
        await asyncio.wait_for(story(queue, started, release), 10)
        workers.cancel()

    asyncio.run(run())


async def done(queue):
    return None


def test_wakes_during_a_pass_become_one_more_pass_and_hold_up_no_other_key():
    async def story(queue, started, release):
        queue.wake(A)
        assert await started.get() == A
        for _ in range(100):
            queue.wake(A)
        queue.wake(B)
        assert await started.get() == B
        release.put_nowait(done)
        assert await started.get() == A
        release.put_nowait(done)
        queue.wake(B)
        assert await started.get() == B
        assert started.empty()

    drive(story)


def test_a_pass_that_raises_is_repeated():
    async def fail(queue):
        raise RuntimeError

    async def story(queue, started, release):
        release.put_nowait(fail)
        queue.wake(A)
        assert [await started.get(), await started.get()] == [A, A]

    drive(story)


def test_a_change_to_what_a_pass_has_read_is_not_lost():
    async def read_then_see_a_change(queue):
        queue.depend(A, on=B)
        queue.wake_dependents(B)

    async def story(queue, started, release):
        release.put_nowait(read_then_see_a_change)
        queue.wake(A)
        assert [await started.get(), await started.get()] == [A, A]

    drive(story)


def test_among_many_a_key_gets_one_pass_for_all_its_tasks_and_alone_one_for_each():
    async def story(queue, started, release):
        def task_of(key):
            queue.nudge_after(key, future := asyncio.Future())
            return future

        async def passes_after(task):
            task.set_result(None)
            await asyncio.sleep(0)
            queue.wake(last := Key("Kind", "default", "last"))
            keys = []
            while (key := await started.get()) != last:
                keys.append(key)
            return keys

        first, second, third = (task_of(B) for _ in range(3))
        assert await passes_after(first) == [B]
        for number in range(100):
            task_of(Key("Kind", "other", str(number)))
        assert await passes_after(second) == []
        assert await passes_after(third) == [B]

    drive(story)


def test_resyncs_come_further_apart_in_a_large_fleet_until_it_has_gone():
    async def story(queue, started, release):
        assert queue.resync_seconds == 600
        for number in [*range(1000), *range(1000)]:
            queue.wake(Key("Kind", "other", str(number)))
        assert queue.resync_seconds == 2000
        for _ in range(1000):
            await started.get()
        assert queue.resync_seconds == 600

    drive(story)
