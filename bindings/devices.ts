// What devices.cpp adds to the addon.

export interface Gpu {
  name: string;
  /** In bytes. */
  memory: number;
  capability: [number, number];
}

export interface Devices {
  libtorch: string;
  builtWithCuda: boolean;
  /** Whether the `.cu` kernels were compiled, which takes nvcc. */
  cudaKernels: boolean;
  cpuKernels: string;
  /** AVX-512 BF16, AMX or Arm BF16. */
  cpuHasBfloat16: boolean;
  /** Whether those instructions make both sampling and training faster than in float32. */
  cpuPrefersBfloat16: boolean;
  mps: boolean;
  gpus: Gpu[];
}

export interface KernelCheck {
  kernel: string;
  passed: boolean;
  /** The error that was measured, or what was thrown. */
  detail: string;
}

export interface DeviceQueries {
  /** Does not create a CUDA context. */
  describeDevices(): Promise<Devices>;
  /** A GPU's (`cuda:N`) free memory in bytes, measured after creating this process's CUDA context. */
  freeMemory(device: string): Promise<number>;
  /** Compares each tuned kernel with its portable version. An absent device (`cpu`, `cuda:N`, `mps`) is a RangeError. */
  checkKernels(device: string, dtype: "float32" | "bfloat16"): Promise<KernelCheck[]>;
}
