// The addon's link between ranks. The headers under native/distributed say what each field means.

export interface Meeting {
  rank: number;
  size: number;
  storeAddress: string;
  storePort: number;
  listener?: number;
  interfaces: string[];
  ownAddress: string;
  timeout: number;
}

export interface NativeFault {
  rank: number;
  code: string;
  cause: string;
  heard: boolean;
}

/** For a process that is nothing but a rank: it cannot be closed, and ends the process soon after a fault. */
export interface NativeCluster {
  allGather(message: { bytes: Uint8Array }): Promise<Uint8Array[]>;
  tensorGroup(count: number, device: string): Promise<object | undefined>;
  progress(): void;
  report(code: string, cause: string): void;
  leave(): void;
}

export interface ClusterAddon {
  Cluster: new (meeting: Meeting, onEnd: (fault: NativeFault | undefined) => void) => NativeCluster;
  /** The descriptor of a socket that listens on a numeric address. */
  listen(address: string, port: number): number;
  /** Exits without waiting for any thread. */
  exitNow(status: number): never;
  /** On Linux, has the kernel kill this process when its parent ends. */
  dieWithParent(): void;
}
