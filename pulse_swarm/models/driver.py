"""What NVIDIA's driver takes of a card. Importing this does not import torch."""

# The driver's context and kernels, which torch's allocator does not count.
CONTEXT_BYTES = 600 * 10**6
# For what the driver, cuBLAS and bitsandbytes load later. They cannot make torch give up cached blocks.
SPARE_BYTES = 400 * 10**6
