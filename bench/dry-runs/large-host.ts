// Imported first into a dry run that needs a large host: the planner then sees a GPU server's memory. See dummy-host.cpp.
import { syncBuiltinESMExports } from "node:module";
import os from "node:os";

os.totalmem = process.constrainedMemory = () => 2 ** 40;
syncBuiltinESMExports();
