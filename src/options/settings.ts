// Each option's name, rule and default are defined here once. Everything that lists options reads these tables.
import type { OpenSeries } from "../diagnostics/metrics.js"
import { checkReserves, readLanes } from "./lanes.js"
import { anything, BadOption, choice, count, read, readAll, type Rule, time, type Values } from "./rules.js"

export const poolRules = {
  name: anything<string>("default"),
  maxSize: count(1, 10),
  /** `undefined` follows `maxSize`, also through a resize. */
  minSize: count(0, undefined),
  maxWait: count(0, Infinity),
  maxUses: count(1, Infinity),
  waitTimeout: time("of zero or more", 3_000),
  connectTimeout: time("above zero", 10_000),
  idleTimeout: time("above zero", 600_000),
  maxLifetime: time("above zero", 1_800_000),
  validateAfter: time("of zero or more", 500),
  heartbeatInterval: time("above zero", 30_000),
  pingTimeout: time("above zero", 1_000),
  resetTimeout: time("above zero", 2_000),
  leakTimeout: time("above zero", 20_000),
  closeTimeout: time("of zero or more", 5_000),
  lanes: anything<ReturnType<typeof readLanes>>(undefined),
  budget: anything<unknown>(undefined),
  captureSites: choice(true, false),
  failFast: choice(true, false),
  databaseCores: count(1, undefined),
  databaseDisks: count(0, 1)
}

export const databaseRules = {
  url: anything(undefined),
  password: anything(undefined),
  credentials: anything(undefined),
  onConnect: anything(undefined),
  targetSessionAttrs: anything(undefined),
  loadBalanceHosts: anything(undefined),
  reset: choice("auto", "always", "never"),
  shareReads: choice(true, false),
  harmlessFunctions: anything<ReadonlyArray<string>>([]),
  queryTimeout: time("above zero", Infinity),
  silenceCheckInterval: time("above zero", 5_000),
  instances: count(1, undefined),
  faults: anything<unknown>(undefined)
}

/** Options that come from the stock `@effect/sql` clients and from mysql2. */
export const stockRules = {
  maxConnections: count(1, undefined),
  minConnections: count(0, 0),
  connectionTTL: time("of zero or more", undefined),
  acquireTimeout: time("of zero or more", undefined),
  maxPreparedStatements: count(0, 0)
}

export const allRules: ReadonlyMap<string, Rule<unknown>> = new Map(
  Object.entries({ ...poolRules, ...databaseRules, ...stockRules })
)

/** The settings that have no option. */
export interface Hidden {
  /** Until a connect has succeeded, each failure goes straight to those who wait, and the next caller tries afresh. */
  readonly provesOnDemand?: boolean
  /** The `minSize` that it will have once it has connected. */
  readonly laterMinSize?: number | undefined
  /** Idle connections beyond this many close within a second. */
  readonly maxIdle?: number | undefined
  /** Where metrics go besides Effect's. */
  readonly moreSeries?: OpenSeries
}

/** A pool's options, checked, with defaults filled in and times in milliseconds. */
export interface Settings extends Values<typeof poolRules>, Hidden {
  /** True for a timeout that the user has not set, which then grows with the round trip to the server. */
  readonly growsWithLatency: { readonly ping: boolean; readonly reset: boolean }
  /** How the drop-in pools wait. pg's and mysql2's pools wait for ever, and programs rely on that during a burst. */
  readonly dropInTimeout: "usual" | "patient"
}

type Given = { readonly [K in keyof typeof poolRules]?: unknown }

export const readSizes = (sizes: Given, currentMax: number): Pick<Settings, "maxSize" | "minSize"> => {
  const maxSize = read("maxSize", sizes.maxSize, count(1, currentMax))
  const minSize = read("minSize", sizes.minSize, poolRules.minSize)
  if (minSize !== undefined && minSize > maxSize) {
    throw new BadOption("minSize", `is ${minSize}, above maxSize. Set it to a whole number from 0 to ${maxSize}.`)
  }
  return { maxSize, minSize }
}

export const readSettings = (given: Given): Settings => {
  const hasBudget = given.budget !== undefined
  const options = hasBudget ? { ...given, minSize: given.minSize ?? 0 } : given
  const [sizes, lanes] = [readSizes(options, poolRules.maxSize.fallback), readLanes(options.lanes)]
  checkReserves(lanes, sizes.maxSize, given.name ? `the maxSize of ${JSON.stringify(given.name)} is` : "maxSize is")
  return {
    ...readAll(poolRules, { ...options, failFast: options.failFast ?? (!hasBudget && options.minSize !== 0) }),
    ...sizes,
    lanes,
    growsWithLatency: { ping: options.pingTimeout === undefined, reset: options.resetTimeout === undefined },
    dropInTimeout: options.waitTimeout === undefined ? "patient" : "usual"
  }
}

export const definedFields = <A extends object>(record: A): A =>
  Object.fromEntries(Object.entries(record).filter(([, value]) => value !== undefined)) as A

/** The fields that are meant for the driver. */
export const driverFields = (options: object): Record<string, unknown> =>
  Object.fromEntries(Object.entries(options).filter(([name, value]) => value !== undefined && !allRules.has(name)))
