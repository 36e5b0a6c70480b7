"""PEFT, imported so that the bitsandbytes which it brings in asks the hub for nothing."""

from importlib import import_module

from pulse_swarm.rl.eight_bit import bitsandbytes

bitsandbytes()
peft = import_module("peft")
