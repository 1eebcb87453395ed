// The doctor command: what this machine has, and what a run would need of it.
import { type Layer, resolveConfig } from "../config/index.js";
import { chooseHardware } from "../policy/hardware.js";
import { formatBytes } from "../shared/units.js";
import type { DoctorFlags } from "./doctor-flags.js";

/** Gives the exit status. */
export async function runDoctor(layers: Layer[], flags: DoctorFlags, print: (text: string) => void): Promise<number> {
  const hardware = await chooseHardware(resolveConfig("doctor", layers).config);
  const { device, dtype, threads, memory } = hardware;
  print(flags.json ? JSON.stringify(hardware) : `${device}, ${dtype}, ${threads} threads, ${formatBytes(memory)}`);
  return 0;
}
