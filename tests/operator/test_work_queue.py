# SPDX-License-Identifier: Apache-2.0
import asyncio

from hostler_operator.cluster.work_queue import WorkQueue


def test_wakes_during_a_pass_make_one_more_and_a_stuck_deployment_delays_no_other():
    async def scenario():
        started, release = asyncio.Queue(), asyncio.Event()

        async def run_pass(namespace, name):
            started.put_nowait(name)
            if name == "slow":
                await release.wait()

        queue = WorkQueue(run_pass)
        queue.wake("default", "slow")
        order = [await started.get()]
        for name in ("slow", "slow", "quick"):
            queue.wake("default", name)
        order.append(await started.get())
        release.set()
        order.append(await started.get())
        await asyncio.gather(*(asyncio.all_tasks() - {asyncio.current_task()}))
        return order, started.empty()

    assert asyncio.run(scenario()) == (["slow", "quick", "slow"], True)


def test_a_pass_that_fails_is_tried_again():
    async def scenario():
        attempts, succeeded = [], asyncio.Event()

        async def run_pass(namespace, name):
            attempts.append(name)
            if len(attempts) == 1:
                raise ConnectionError
            succeeded.set()
            return 600

        queue = WorkQueue(run_pass)
        queue.wake("default", "a")
        await succeeded.wait()
        await queue.close()
        return attempts

    assert asyncio.run(scenario()) == ["a", "a"]
