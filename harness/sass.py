"""Reads registers, spills and instruction counts out of GPU machine code."""

import re
import subprocess
import tempfile
from collections import Counter
from dataclasses import dataclass
from pathlib import Path

import triton

from hmstunet_kernels import native

# The block sizes of csrc/, which machine code does not record.
_THREADS = {"normalise|solve_image|report": 1024, "dynamic_conv|sum_tiles|gate_": 256, "": 128}


@dataclass(frozen=True)
class MachineCode:
    name: str
    registers: int
    stack_bytes: int
    """Above 0, the kernel spills or keeps an array in local memory."""
    opcodes: Counter
    looped: int
    """How many of the instructions are inside a loop."""

    @property
    def instructions(self):
        return self.opcodes.total() - self.opcodes["NOP"]

    def executed(self, trips):
        """The instructions that a thread runs, if its one loop goes round `trips` times."""
        return self.instructions + (trips - 1) * self.looped

    def count(self, pattern):
        return sum(n for opcode, n in self.opcodes.items() if re.match(pattern, opcode))

    def summary(self, threads):
        # Each of a multiprocessor's four schedulers has 16,384 registers, given out 256 at a time.
        warps = min(4 * (16384 // (-(-self.registers // 8) * 256)), 64)
        return {
            "threads": threads,
            "registers": self.registers,
            "stack_bytes": self.stack_bytes,
            "resident_warps": warps - warps % (threads // 32),
            "loads": self.count(r"LDG(STS)?\b"),
            "wide_loads": self.count(r"LDG(STS)?\b.*\.128"),
            "stores": self.count(r"STG"),
            "wide_stores": self.count(r"STG.*\.128"),
            "tensor_core_instructions": self.count(r"H(G)?MMA"),
            "atomics": self.count(r"(ATOM|RED)[GS]?\b"),
        }


def disassemble(binary, architecture):
    """Every kernel for `architecture` in a cubin or a shared library, given as bytes."""
    with tempfile.NamedTemporaryFile() as file:
        file.write(binary)
        file.flush()

        def dump(flag):
            command = [triton.knobs.nvidia.cuobjdump.path, flag, file.name]
            if b".nv_fatbin" in binary:
                command += ["-arch", f"sm_{architecture}"]
            return subprocess.run(command, capture_output=True, text=True, check=True).stdout

        usage, listing = dump("--dump-resource-usage"), dump("-sass")
    bodies = {}
    for function in listing.split("Function : ")[1:]:
        found = re.findall(r"/\*([0-9a-f]{4,})\*/\s+(?:@\S+\s+)?([A-Z][\w.]*)([^;]*)", function)
        bodies[function.split()[0]] = Counter(opcode for _, opcode, _ in found), _looped(found)
    return [
        MachineCode(name, int(registers), int(stack), *bodies[name])
        for name, registers, stack in re.findall(r"Function (\S+):\s+REG:(\d+) STACK:(\d+)", usage)
    ]


def _looped(instructions):
    """A branch to an earlier address closes a loop. Every instruction is 16 bytes."""
    inside = set()
    for address, opcode, operands in instructions:
        target = re.search(r"0x([0-9a-f]+)\s*$", operands)
        if opcode.startswith("BRA") and target and int(target[1], 16) < int(address, 16):
            inside.update(range(int(target[1], 16), int(address, 16) + 16, 16))
    return len(inside)


def extension_kernels(architecture):
    """A summary of each CUDA kernel in the installed extension, by its C++ name."""
    codes = disassemble(Path(native.extension().__file__).read_bytes(), architecture)
    names = subprocess.check_output(["c++filt", *(code.name for code in codes)], text=True)
    rows = []
    for code, name in zip(codes, names.splitlines(), strict=True):
        kernel = re.search(r"\w+_kernel(<.*>)?", name)[0]
        threads = next(n for pattern, n in _THREADS.items() if re.match(pattern, kernel))
        rows.append({"kernel": kernel, **code.summary(threads)})
    return sorted(rows, key=lambda row: row["kernel"])
