import { createHash } from "node:crypto";
import { existsSync, readdirSync, readFileSync, readlinkSync, statSync } from "node:fs";
import { join } from "node:path";
import { expect, onTestFinished, test, vi } from "vitest";
import { cudaSettings } from "../../scripts/setup/cuda.js";
import { fetchFlashInfer } from "../../scripts/setup/flashinfer.js";
import { wantedCuda } from "../../scripts/setup/gpu.js";
import { findLibtorch } from "../../scripts/setup/libtorch.js";
import { chooseVariant } from "../../scripts/setup/variants.js";
import { folderWith } from "../common/workers/support.js";
import { libtorchFiles, makeWheel, serve, zipOf } from "./support.js";

const NCCL = 'nvidia-nccl-cu13==2.30.7; platform_system == "Linux"';
const TOOLKIT = "cuda-toolkit[cublas,cudart]==13.0.3";
const METADATA = ["filelock", TOOLKIT, NCCL, "triton"].map((name) => `Requires-Dist: ${name}\n`).join("");
const RUNTIME = { "nvidia/cu13/include/cuda_runtime_api.h": "#define CUDART_VERSION  13000\n" };
const CUDA_TORCH = { ...libtorchFiles("torch"), "torch/lib/libtorch_cuda.so": "", ...RUNTIME };
const PYTHON = { "bin/python3": '#!/bin/sh\necho "$HOME/torch"' };

const driver = (version: string, capability = "9.0") => ({
  "bin/nvidia-smi": `#!/bin/sh
case "$1" in
  -L) echo "GPU 0: Mock (UUID: GPU-0)";;
  --query-gpu*) echo ${capability};;
  *) echo "| NVIDIA-SMI 580.65  Driver Version: 580.65  CUDA Version: ${version} |";;
esac`,
});

const FLASHINFER_FILES = [
  "flashinfer/data/include/flashinfer/attention/prefill.cuh",
  "flashinfer/data/include/flashinfer/gemm/gemm.cuh",
  "flashinfer/data/cccl/libcudacxx/include/cuda/cmath",
  "flashinfer/__init__.py",
  "flashinfer_python-1.dist-info/licenses/LICENSE",
];
const flashInferWheel = () => zipOf(Object.fromEntries(FLASHINFER_FILES.map((name) => [name, ""])));

/** Notes its arguments, and has only the CUDA wheel. */
function pip({ withLibraries = true, flashInfer = flashInferWheel() } = {}) {
  const torch = makeWheel({ "torch/lib/libtorch_cuda.so": "", "torch-2.dist-info/METADATA": METADATA });
  const libraries = zipOf({ ...RUNTIME, "nvidia/nccl/lib/libnccl.so.2": "", "nvidia/__init__.py": "" });
  const headers = zipOf({ "nvidia/cu13/include/crt/host_defines.h": "", "nvidia/cu13/bin/nvcc": "" });
  return {
    "bin/pip": `#!/bin/sh
while [ "$1" != --dest ]; do shift; done; folder=$2; shift 2
printf '%s\\n' "$@" >> "$HOME/asked"
case "$1" in
  torch*) /bin/cp "${torch.path}" "$folder";;
  flashinfer*) /bin/cp "${flashInfer.path}" "$folder";;
  nvidia-cuda-nvcc*) /bin/cp "${headers.path}" "$folder";;
  *) ${withLibraries ? `/bin/cp "${libraries.path}" "$folder"` : "echo ERROR: no such package >&2; exit 1"};;
esac`,
  };
}

async function machine(files: Record<string, string>, variables: Record<string, string> = {}) {
  const home = folderWith(files);
  const mirror = await serve((_, response) => response.writeHead(404).end());
  const places = { HOME: home, PATH: join(home, "bin"), COHORT_CACHE_DIR: join(home, "cache"), CUDA_HOME: home };
  const sources = { COHORT_LIBTORCH_MIRROR: mirror, PIP_NO_INDEX: "1", no_proxy: "*" };
  const all = {
    ...places,
    ...sources,
    LIBTORCH: "",
    COHORT_CUDA: "",
    CUDACXX: "",
    COHORT_FLASHINFER: "0",
    ...variables,
  };
  for (const [name, value] of Object.entries(all)) vi.stubEnv(name, value);
  const said = vi.spyOn(process.stderr, "write").mockReturnValue(true);
  onTestFinished(() => {
    vi.unstubAllEnvs();
    said.mockRestore();
  });
  const asked = () => readFileSync(join(home, "asked"), "utf8").trim().split("\n");
  return { home, said, asked, find: () => findLibtorch(chooseVariant(wantedCuda())) };
}

test.each([
  ["no driver", {}, "", undefined],
  ["a driver that fails", { "bin/nvidia-smi": "#!/bin/sh\necho No devices were found; exit 6" }, "", undefined],
  ["a new driver", driver("13.1"), "", 13],
  ["a driver from the future", driver("14.0"), "", 13],
  ["an older driver", driver("12.4"), "", 12],
  ["a V100", driver("13.0", "7.0"), "", 12],
  ["a GPU that is not wanted", driver("13.0"), "0", undefined],
  ["a login node", {}, "13", 13],
])("the CUDA for %s", async (_, files, setting, expected) => {
  await machine(files, { COHORT_CUDA: setting });
  expect(wantedCuda()).toBe(expected);
});

test("a driver that is too old and a wrong COHORT_CUDA are errors", async () => {
  await machine(driver("11.8"));
  expect(wantedCuda).toThrow(/CUDA 11.*COHORT_CUDA=0/);
  vi.stubEnv("COHORT_CUDA", "yes");
  expect(wantedCuda).toThrow("COHORT_CUDA is yes");
});

test("with a GPU a CPU PyTorch is passed over, and the wheel's NVIDIA libraries go where it looks", async () => {
  const { asked, find } = await machine({ ...driver("13.0"), ...pip(), ...PYTHON, ...libtorchFiles("torch") });
  const libtorch = await find();
  expect(existsSync(join(libtorch, "lib/../../nvidia/nccl/lib/libnccl.so.2"))).toBe(true);
  expect(await find()).toBe(libtorch);
  expect(asked()).toEqual(["torch==2.14.1", "--no-deps", TOOLKIT, NCCL]);
});

test("an installed CUDA PyTorch is used only if the driver is new enough for it", async () => {
  const { home, asked, find } = await machine({ ...driver("12.8"), ...pip(), ...PYTHON, ...CUDA_TORCH });
  expect(await find()).toContain("cuda12");
  expect(asked().slice(0, 3)).toEqual(["torch==2.14.1+cu126", "--no-deps", "--extra-index-url"]);
  vi.stubEnv("COHORT_CUDA", "13");
  expect(await find()).toBe(join(home, "torch"));
});

test("without a GPU the CUDA wheel serves for a CPU build", async () => {
  const libtorch = await (await machine(pip())).find();
  expect(readdirSync(join(libtorch, "../nvidia"))).toEqual(["cu13", "nccl"]);
  expect(await cudaSettings(libtorch, undefined)).toEqual({ COHORT_CUDA: "OFF" });
});

test("a CUDA libtorch without its libraries is not kept, and no CPU one is taken in silence", async () => {
  const { home, find } = await machine({ ...driver("13.0"), ...pip({ withLibraries: false }) });
  await expect(find()).rejects.toThrow(/no such package.*COHORT_CUDA=0/s);
  expect(readdirSync(join(home, "cache"))).toEqual([]);
});

test("a CPU libtorch that was asked for on a GPU machine gets a notice", async () => {
  const { home, said } = await machine(libtorchFiles("torch"));
  expect(await cudaSettings(join(home, "torch"), 13)).toEqual({});
  expect(said.mock.calls.join()).toContain("no GPU will be used");
});

const nvcc = (release: string) => ({ "bin/nvcc": `#!/bin/sh\necho "Cuda compilation tools, release ${release}, V0"` });

test.each([
  ["no nvcc", {}],
  ["the nvcc of another CUDA", nvcc("12.4")],
])("with %s, NVIDIA's own is fetched once", async (_, files) => {
  const { home, asked } = await machine({ ...CUDA_TORCH, ...pip(), ...files });
  const settings = () => cudaSettings(join(home, "torch"), 13);
  const NVCC = join(home, "cache/nvcc-13.0/nvidia/cu13/bin/nvcc");
  const fetched = { COHORT_CUDA: "ON", CUDA_HEADERS: "", NVCC, FLASHINFER: "" };
  expect([await settings(), await settings()]).toEqual([fetched, fetched]);
  expect(asked()).toEqual(
    ["cuda-nvcc", "nvvm", "cuda-crt", "cuda-cccl", "cuda-runtime"].map((name) => `nvidia-${name}==13.0.*`),
  );
  expect(statSync(NVCC).mode & 0o100).toBe(0o100);
  expect(readlinkSync(join(NVCC, "../../lib64"))).toBe("lib");
});

test("the machine's own nvcc is taken if it suits", async () => {
  const { home } = await machine({ ...CUDA_TORCH, ...nvcc("13.1") });
  expect(await cudaSettings(join(home, "torch"), 13)).toMatchObject({ NVCC: join(home, "bin/nvcc") });
});

test("for CUDA 12, which has no nvcc as a package, the headers are fetched and the loss is named", async () => {
  const runtime = { "nvidia/cu13/include/cuda_runtime_api.h": "#define CUDART_VERSION  12060\n" };
  const { home, said } = await machine({ ...CUDA_TORCH, ...runtime, ...pip() });
  const CUDA_HEADERS = join(home, "cache/cuda-headers-12.6");
  expect(await cudaSettings(join(home, "torch"), 12)).toEqual({ COHORT_CUDA: "ON", CUDA_HEADERS });
  expect(said.mock.calls.join()).toContain("kernels are left out");
});

test("FlashInfer's attention headers and licence are fetched once", async () => {
  const flashInfer = flashInferWheel();
  const { home, asked } = await machine(pip({ flashInfer }));
  const pin = { version: "1", sha256: createHash("sha256").update(flashInfer.bytes).digest("hex") };
  const folder = await fetchFlashInfer(home, pin);
  expect(await fetchFlashInfer(home, pin)).toBe(folder);
  expect(asked()).toEqual(["flashinfer-python==1", "--no-deps"]);
  const names = readdirSync(folder, { recursive: true, encoding: "utf8" });
  expect(names.filter((name) => statSync(join(folder, name)).isFile()).sort()).toEqual([
    "LICENSE",
    "cccl/libcudacxx/include/cuda/cmath",
    "include/flashinfer/attention/prefill.cuh",
  ]);
});

test("a FlashInfer wheel with another checksum is not kept, and the build goes on without it", async () => {
  const { home, said } = await machine({ ...CUDA_TORCH, ...pip(), ...nvcc("13.0") }, { COHORT_FLASHINFER: "" });
  expect(await cudaSettings(join(home, "torch"), 13)).toMatchObject({ COHORT_CUDA: "ON", FLASHINFER: "" });
  expect(said.mock.calls.join()).toMatch(/wrong checksum.*slower attention/);
  expect(readdirSync(join(home, "cache"))).toEqual([]);
});

test("FlashInfer is taken from the cache without pip, as in the GPU kit", async () => {
  const cached = { "cache/flashinfer-0.7.8.post1/include/flashinfer/attention/prefill.cuh": "" };
  const { home } = await machine({ ...CUDA_TORCH, ...cached, ...nvcc("13.0") }, { COHORT_FLASHINFER: "" });
  const FLASHINFER = join(home, "cache/flashinfer-0.7.8.post1");
  expect(await cudaSettings(join(home, "torch"), 13)).toMatchObject({ FLASHINFER });
});
