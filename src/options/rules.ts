/** An option has a value that cannot be used. Users get it as a `PoolConfigError`. */
export class BadOption extends Error {
  constructor(
    readonly option: string,
    problem: string
  ) {
    super(`Option ${option} ${problem}`)
  }
}

/** What one option accepts, and is when it is left out. */
export interface Rule<A> {
  readonly fallback: A
  readonly advice: string
  readonly accepts: (value: unknown) => boolean
  /** It is in milliseconds here, and any `Duration` input for users. */
  readonly isTime?: boolean
  /** The value that a person means by this text. */
  readonly fromText?: (text: string) => unknown
}

export const count = <A extends number | undefined>(least: number, fallback: A): Rule<number | A> => ({
  fallback,
  advice: `Set it to a whole number of ${least} or more${fallback === Infinity ? ", or Infinity for no limit" : ""}.`,
  accepts: (value) => value === fallback || (Number.isInteger(value) && (value as number) >= least),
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
export const timeFromText = (text: string): unknown => {
  if (text === "0") return 0
  if (/^infinity$/i.test(text)) return Infinity
  const [, amount, unit = ""] = /^(\d+(?:\.\d+)?)\s*([a-z]+)$/.exec(text.toLowerCase()) ?? []
  const millis = units.find(([name]) => name.test(unit))?.[1]
  return millis === undefined ? text : Number(amount) * millis
}

export const time = <A extends number | undefined>(
  range: "above zero" | "of zero or more",
  fallback: A
): Rule<number | A> => ({
  fallback,
  advice: `Set it to a time ${range} such as "3 seconds" or "500 millis", or Infinity to turn it off.`,
  accepts: (value) => typeof value === "number" && (range === "above zero" ? value > 0 : value >= 0),
  isTime: true,
  fromText: timeFromText
})

/** The first is the default. */
export const choice = <const A>(...choices: readonly [A, ...Array<A>]): Rule<A> => ({
  fallback: choices[0],
  advice: `Set it to one of: ${choices.join(", ")}.`,
  accepts: (value) => choices.includes(value as A)
})

/** For an option that is checked where it is used, if at all. */
export const anything = <A>(fallback: A): Rule<A> => ({ fallback, advice: "", accepts: () => true })

export const refusal = (rule: Rule<unknown>, value: unknown): string =>
  `is ${typeof value === "string" ? JSON.stringify(value) : String(value)}. ${rule.advice}`

export const read = <A>(option: string, value: unknown, rule: Rule<A>): A => {
  if (value === undefined) return rule.fallback
  if (!rule.accepts(value)) throw new BadOption(option, refusal(rule, value))
  return value as A
}

export type Values<Rules> = { readonly [K in keyof Rules]: Rules[K] extends Rule<infer A> ? A : never }

export const readAll = <Rules extends Record<string, Rule<unknown>>>(rules: Rules, options: object): Values<Rules> =>
  Object.fromEntries(
    Object.entries(rules).map(([option, rule]) => [option, read(option, Reflect.get(options, option), rule)])
  ) as Values<Rules>
