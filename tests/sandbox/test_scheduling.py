"""The scheduler overrides a private method, so a new release of pytest-xdist could bypass it."""

from unittest import mock

from tests.scheduling import SandboxOnFirstWorker

GROUPS = ("sandbox-a", "sandbox-b", "sandbox-c", "unit-a", "unit-b")
TESTS = [f"test_{number}@{group}" for group in GROUPS for number in range(3)]


def test_the_second_worker_takes_sandbox_tests_only_when_no_others_are_left():
    scheduler = SandboxOnFirstWorker(mock.Mock(getvalue=lambda _: ["2*popen"]))
    first, second = workers = [mock.Mock(shutting_down=False) for _ in range(2)]
    for worker in workers:
        scheduler.add_node(worker)
        scheduler.add_node_collection(worker, TESTS)

    def sent_to(worker):
        return [index for call in worker.send_runtest_some.call_args_list for index in call.args[0]]

    def groups_of(worker):
        return [TESTS[index].partition("@")[2] for index in sent_to(worker)[::3]]

    scheduler.schedule()
    for done in range(4):
        scheduler.mark_test_complete(second, sent_to(second)[done])

    assert groups_of(first) == ["sandbox-a"]
    assert groups_of(second) == ["unit-a", "unit-b", "sandbox-b"]
