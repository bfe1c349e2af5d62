# SPDX-License-Identifier: Apache-2.0
"""Loads a cubin into torch's context, and launches it on torch's stream, so that graphs capture it."""

import ctypes
from typing import Any

import torch
from cuda.bindings import driver

from hostler_kernels.runtime.cuda.nvrtc import cubin
from hostler_kernels.runtime.cuda.program import Argument, Program
from hostler_kernels.runtime.device import Device

_MAX_ARGUMENTS = 24


class Function:
    def __init__(self, program: Program, device: Device) -> None:
        torch.cuda.synchronize(device.torch_device)  # makes torch's context current on this thread
        image = cubin(program, device.real.capability, posing_as=device.capability)
        (self._module,) = checked(driver.cuModuleLoadData(image))
        (self._function,) = checked(driver.cuModuleGetFunction(self._module, program.name.encode()))
        limit = driver.CUfunction_attribute.CU_FUNC_ATTRIBUTE_MAX_DYNAMIC_SHARED_SIZE_BYTES
        checked(driver.cuFuncSetAttribute(self._function, limit, program.shared_bytes))
        self._device_index = device.torch_device.index
        # The driver copies as much of each slot as its argument has, and an integer's low half comes first.
        self._slots = (ctypes.c_int64 * _MAX_ARGUMENTS)()
        self._addresses = (ctypes.c_int64 * _MAX_ARGUMENTS)(
            *(ctypes.addressof(self._slots) + 8 * index for index in range(_MAX_ARGUMENTS))
        )
        self._config = config = driver.CUlaunchConfig()
        config.blockDimX = program.threads
        config.blockDimY = 1
        config.blockDimZ = 1
        config.sharedMemBytes = program.shared_bytes
        attributes = []
        if device.uses_pdl:
            pdl = driver.CUlaunchAttribute()
            pdl.id = driver.CUlaunchAttributeID.CU_LAUNCH_ATTRIBUTE_PROGRAMMATIC_STREAM_SERIALIZATION
            pdl.value.programmaticStreamSerializationAllowed = 1
            attributes.append(pdl)
        if program.cluster > 1:
            cluster = driver.CUlaunchAttribute()
            cluster.id = driver.CUlaunchAttributeID.CU_LAUNCH_ATTRIBUTE_CLUSTER_DIMENSION
            cluster.value.clusterDim.x = program.cluster
            cluster.value.clusterDim.y = 1
            cluster.value.clusterDim.z = 1
            attributes.append(cluster)
        if attributes:
            config.attrs = attributes
            config.numAttrs = len(attributes)

    def launch(self, grid: tuple[int, ...], arguments: tuple[Argument, ...]) -> None:
        config = self._config
        config.gridDimX, config.gridDimY, config.gridDimZ = grid
        config.hStream = driver.CUstream(torch._C._cuda_getCurrentRawStream(self._device_index))
        self._slots[: len(arguments)] = [
            (value or 0) if value is None or isinstance(value, int) else value.data_ptr()
            for value in arguments
        ]
        checked(driver.cuLaunchKernelEx(config, self._function, ctypes.addressof(self._addresses), 0))


def checked(returned: tuple[Any, ...]) -> tuple[Any, ...]:
    if returned[0] == driver.CUresult.CUDA_ERROR_OUT_OF_MEMORY:
        raise MemoryError(returned[0].name)
    if returned[0]:
        raise RuntimeError(returned[0].name)
    return returned[1:]
