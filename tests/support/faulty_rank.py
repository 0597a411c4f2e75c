"""Imported by forked ranks alone: on rank 1, the fastest instruction set fails its self-test."""

import torch.distributed as dist

from tailrace.ops.cpu import device, instruction_sets, self_test


def _find_fault(name, *needs):
    if dist.get_rank() == 1 and name == instruction_sets()[0]:
        return "a lane is wrong"
    return self_test.find_fault(name, *needs)


device.find_fault = _find_fault
