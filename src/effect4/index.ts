// `#effect` on Effect 4. The rest of the source uses only this and the names that both versions have.
export * from "./names.js"
export * from "./config.js"
export * from "./fibers.js"
export { checkInternals, wasInterrupted } from "./internals.js"
export * from "./lineage.js"
export * from "./streams.js"
export * from "./telemetry.js"
