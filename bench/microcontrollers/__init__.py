"""The MLPerf Tiny models on boards under QEMU, beside CMSIS-NN's recorded figures."""
