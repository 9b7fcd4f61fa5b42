import { Duration, Option } from "effect"
import { PoolConfigError } from "../pool/errors.js"

/** What one kind of option accepts. */
export interface Rule {
  readonly accepted: string
  /** The value as a count or in milliseconds; `undefined` when it is refused. */
  readonly read: (value: unknown) => number | undefined
  /** The value that a person means by this text. */
  readonly fromText: (text: string) => unknown
}

const count = (least: number, unlimited: boolean): Rule => ({
  accepted: `a whole number of ${least} or more${unlimited ? ", or Infinity for no limit" : ""}`,
  read: (value) =>
    typeof value === "number" && value >= least && (Number.isInteger(value) || (unlimited && value === Infinity))
      ? value
      : undefined,
  fromText: (text) => (/^\d+$/.test(text) ? Number(text) : /^infinity$/i.test(text) ? Infinity : text)
})

const units: ReadonlyArray<readonly [RegExp, number]> = [
  [/^(ms|msecs?|millis?|milliseconds?)$/, 1],
  [/^(s|secs?|seconds?)$/, 1_000],
  [/^(m|mins?|minutes?)$/, 60_000],
  [/^(h|hrs?|hours?)$/, 3_600_000],
  [/^(d|days?)$/, 86_400_000]
]

// A bare number stays text, and so is refused: some pools count in seconds and others in milliseconds.
const timeFromText = (text: string): unknown => {
  if (text === "0") return 0
  if (/^infinity$/i.test(text)) return Infinity
  const [, amount, unit = ""] = /^(\d+(?:\.\d+)?)\s*([a-z]+)$/.exec(text.toLowerCase()) ?? []
  const millis = units.find(([name]) => name.test(unit))?.[1]
  return millis === undefined ? text : Number(amount) * millis
}

// Duration.decode turns a negative time or NaN into zero without a word.
const isNegativeOrNaN = (value: unknown): boolean =>
  [value].flat().some((part) => !Duration.isDuration(part) && !(Number.parseFloat(String(part)) >= 0))

const time = (zeroAllowed: boolean): Rule => ({
  accepted: `a time ${zeroAllowed ? "of zero or more" : "above zero"} such as "3 seconds" or "500 millis", or Infinity to turn it off`,
  read: (value) =>
    Duration.decodeUnknown(value).pipe(
      Option.map(Duration.toMillis),
      Option.filter((millis) => millis > 0 || (zeroAllowed && !isNegativeOrNaN(value))),
      Option.getOrUndefined
    ),
  fromText: timeFromText
})

const rules = {
  maxSize: count(1, false),
  minSize: count(0, false),
  maxWait: count(0, true),
  maxUses: count(1, true),
  databaseCores: count(1, false),
  databaseDisks: count(0, false),
  waitTimeout: time(true),
  connectTimeout: time(false),
  idleTimeout: time(false),
  maxLifetime: time(false),
  validateAfter: time(true),
  heartbeatInterval: time(false),
  pingTimeout: time(false),
  resetTimeout: time(false),
  leakTimeout: time(false),
  closeTimeout: time(true),
  // The database drivers.
  instances: count(1, false),
  queryTimeout: time(false),
  silenceCheckInterval: time(false),
  maxPreparedStatements: count(0, false),
  // The names that the stock @effect/sql clients use.
  maxConnections: count(1, false),
  minConnections: count(0, false),
  connectionTTL: time(false)
} satisfies Record<string, Rule>

export type NumericOption = keyof typeof rules

export const numericOptions: ReadonlyArray<string> = Object.keys(rules)

export const ruleFor = (option: string): Rule | undefined => (rules as Record<string, Rule>)[option]

export const badOption = (option: string, problem: string): PoolConfigError =>
  new PoolConfigError({ option, message: `Option ${option} ${problem}` })

export const refusal = (rule: Rule, value: unknown): string =>
  `is ${typeof value === "string" ? JSON.stringify(value) : String(value)}. Set it to ${rule.accepted}.`

/** Throws `PoolConfigError` for a value that the option's rule refuses. */
export const readOption = <Fallback extends number | undefined>(
  options: { readonly [K in NumericOption]?: unknown },
  option: NumericOption,
  fallback: Fallback
): number | Fallback => {
  const value = options[option]
  if (value === undefined) return fallback
  const number = rules[option].read(value)
  if (number === undefined) throw badOption(option, refusal(rules[option], value))
  return number
}
