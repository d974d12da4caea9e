"""Decides which of pytest-xdist's workers runs which group of tests."""

from xdist.scheduler import LoadGroupScheduling

SANDBOX_GROUPS = "sandbox-"
"""The prefix of the groups that need a sandbox."""


class SandboxOnFirstWorker(LoadGroupScheduling):
    """The first worker starts with the groups that need a sandbox, and the others with the rest.

    A second sandbox costs a start, an export of the base and its idle servers. So it starts only
    when the other tests have run out.
    """

    def _assign_work_unit(self, node):
        is_first = node is self.nodes[0]
        fitting = (each for each in self.workqueue if each.startswith(SANDBOX_GROUPS) == is_first)
        if group := next(fitting, None):
            self.workqueue.move_to_end(group, last=False)
        super()._assign_work_unit(node)
