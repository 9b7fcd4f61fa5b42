// A worker runs several files, so that it loads Effect and the drivers only once. Each file still gets its own copy of
// the source and of this folder, and none of an earlier file's stubs.
import { vi } from "vitest"

vi.resetModules()
vi.useRealTimers()
vi.unstubAllEnvs()
vi.unstubAllGlobals()
