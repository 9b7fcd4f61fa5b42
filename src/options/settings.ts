import { Effect } from "effect"
import { PoolConfigError } from "../pool/errors.js"
import type { PoolOptions } from "../pool/PoolOptions.js"
import { badOption, readOption } from "./rules.js"

/** `PoolOptions` checked, with defaults filled in and times in milliseconds. */
export interface Settings {
  readonly name: string
  readonly maxSize: number
  /** `undefined` follows `maxSize`, also through a resize. */
  readonly minSize: number | undefined
  readonly maxWait: number
  readonly maxUses: number
  readonly waitTimeout: number
  readonly connectTimeout: number
  readonly idleTimeout: number
  readonly maxLifetime: number
  readonly validateAfter: number
  readonly heartbeatInterval: number
  readonly pingTimeout: number
  readonly resetTimeout: number
  readonly stretches: { readonly ping: boolean; readonly reset: boolean }
  /** How the drop-ins wait. What they replace waits for ever, and programs count on that to get a burst through. */
  readonly dropInTimeout: "usual" | "patient"
  readonly leakTimeout: number
  readonly closeTimeout: number
  readonly captureSites: boolean
  readonly failFast: boolean
  readonly sizeCeiling: number | undefined
}

export type Sizes = Pick<PoolOptions, "maxSize" | "minSize">

export const readSizes = (sizes: Sizes, currentMax: number): Pick<Settings, "maxSize" | "minSize"> => {
  const maxSize = readOption(sizes, "maxSize", currentMax)
  const minSize = readOption(sizes, "minSize", undefined)
  if (minSize !== undefined && minSize > maxSize) {
    throw badOption("minSize", `is ${minSize}, above maxSize. Set it to a whole number from 0 to ${maxSize}.`)
  }
  return { maxSize, minSize }
}

export const readChoice = <A>(option: string, value: A | undefined, choices: readonly [A, ...Array<A>]): A => {
  if (value === undefined) return choices[0]
  if (choices.includes(value)) return value
  throw badOption(option, `is ${JSON.stringify(value)}. Set it to one of: ${choices.join(", ")}.`)
}

export const readSettings = (options: PoolOptions): Settings => {
  const cores = readOption(options, "databaseCores", undefined)
  const disks = readOption(options, "databaseDisks", 1)
  return {
    name: options.name ?? "default",
    ...readSizes(options, 10),
    maxWait: readOption(options, "maxWait", Infinity),
    maxUses: readOption(options, "maxUses", Infinity),
    waitTimeout: readOption(options, "waitTimeout", 3_000),
    connectTimeout: readOption(options, "connectTimeout", 10_000),
    idleTimeout: readOption(options, "idleTimeout", 600_000),
    maxLifetime: readOption(options, "maxLifetime", 1_800_000),
    validateAfter: readOption(options, "validateAfter", 500),
    heartbeatInterval: readOption(options, "heartbeatInterval", 30_000),
    pingTimeout: readOption(options, "pingTimeout", 1_000),
    resetTimeout: readOption(options, "resetTimeout", 2_000),
    stretches: { ping: options.pingTimeout === undefined, reset: options.resetTimeout === undefined },
    dropInTimeout: options.waitTimeout === undefined ? "patient" : "usual",
    leakTimeout: readOption(options, "leakTimeout", 20_000),
    closeTimeout: readOption(options, "closeTimeout", 5_000),
    captureSites: readChoice("captureSites", options.captureSites, [true, false]),
    failFast: readChoice("failFast", options.failFast ?? options.minSize !== 0, [true, false]),
    sizeCeiling: cores === undefined ? undefined : cores * 2 + disks
  }
}

/** Runs code that reads options, and makes a typed failure of the `PoolConfigError` that it may throw. */
export const checkOptions = <A>(read: () => A): Effect.Effect<A, PoolConfigError> =>
  Effect.catchAllDefect(Effect.sync(read), (defect) =>
    defect instanceof PoolConfigError ? Effect.fail(defect) : Effect.die(defect)
  )
