"""All that depends on the operating system, on the accelerator or on others' private names."""
