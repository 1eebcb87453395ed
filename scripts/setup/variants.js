/**
 * A build of libtorch that set-up can fetch.
 * @typedef {object} Variant
 * @property {string} name Its folder in the cache.
 * @property {() => boolean} suits Whether it is for this machine.
 * @property {{ base: string, file: string, sha256: string }} [archive] The official wheel, which is a zip file.
 * @property {string} requirement What to ask pip for.
 * @property {string[]} unwanted Libraries that show that pip picked another variant, which needs more packages.
 */

const VERSION = "2.13.0";
const MACHINE = `${process.platform}-${process.arch}`;

/** The PyTorch releases whose libtorch the engine builds against. */
export const SUPPORTED = { major: 2, oldestMinor: 11, newestMinor: 14 };

/** @type {Variant} */
const CPU = {
  name: `libtorch-${VERSION}-cpu-${MACHINE}`,
  suits: () => true,
  requirement: `torch==${VERSION}`,
  unwanted: ["libtorch_cuda.so"],
};

/**
 * The first that suits is used.
 * @type {Variant[]}
 */
const VARIANTS = [
  {
    ...CPU,
    suits: () => MACHINE === "linux-x64",
    archive: {
      base: "https://download.pytorch.org/whl/cpu/",
      file: `torch-${VERSION}+cpu-cp311-cp311-manylinux_2_28_x86_64.whl`,
      sha256: "6746dbcbeb526eb61330b76b41ff1b4eb848951103a892eeb080dfa2b264667b",
    },
  },
];

export function chooseVariant() {
  return VARIANTS.find(({ suits }) => suits()) ?? CPU;
}
