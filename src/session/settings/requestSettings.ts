/** PostgreSQL settings by name, such as `{ role: "shop", "app.tenant": 7, statement_timeout: "2s" }`. */
export type GivenSettings<Own = Record<string, unknown>> = {
  readonly [K in keyof Own]-?: string | number | bigint | boolean
}

export type Assignment = readonly [name: string, value: string | null]

/** A statement did not run because of its settings. The message has their names, and never their values. */
export class SettingsRefusal extends Error {}

/** The server reads these when a transaction or session begins, which is before a request's settings are applied. */
const comesTooLate = /^((default_)?transaction_|session_authorization$|client_encoding$)/

const problemWith = (name: string, value: unknown): string | undefined => {
  const setting = `Setting ${JSON.stringify(name)} of withSettings`
  if (comesTooLate.test(name)) return `${setting} cannot be set for a request. Use role, or a transaction's options.`
  if (/^(string|bigint|boolean)$/.test(typeof value) || Number.isFinite(value)) return undefined
  const shown = value == null || typeof value === "number" ? String(value) : `of type ${typeof value}`
  return `${setting} is ${shown}. Set it to a string, a number or a boolean.`
}

/** The role comes last, since it may lack the right to set the others. */
export const inOrder = (values: ReadonlyMap<string, string | null>): Array<Assignment> =>
  [...values].sort(([a], [b]) => Number(a === "role") - Number(b === "role"))

/** The settings of one `withSettings`, merged with those of any further out. */
export class RequestSettings {
  /** How many `withSettings` are running inside this one, within a loan. See withSettings.ts. */
  innerSettings = 0

  private constructor(
    readonly values: ReadonlyMap<string, string>,
    /** Set when the settings are invalid. Every statement under them then fails with this message. */
    readonly problem: string | undefined
  ) {}

  static of(given: object): RequestSettings {
    const prototype: unknown = given && Object.getPrototypeOf(given)
    if (!given || (prototype !== Object.prototype && prototype !== null)) {
      return RequestSettings.refusing("withSettings takes a plain object of names and values.")
    }
    const values = new Map<string, string>()
    for (const [name, value] of Object.entries(given)) {
      const problem = problemWith(name.toLowerCase(), value)
      if (problem) return RequestSettings.refusing(problem)
      values.set(name.toLowerCase(), String(value))
    }
    return new RequestSettings(values, undefined)
  }

  static refusing(problem: string): RequestSettings {
    return new RequestSettings(new Map(), problem)
  }

  /** `inner` wins where both name a setting. */
  static merge(outer: RequestSettings | undefined, inner: RequestSettings | undefined): RequestSettings | undefined {
    if (!outer || !inner || outer === inner) return inner ?? outer
    return new RequestSettings(new Map([...outer.values, ...inner.values]), outer.problem ?? inner.problem)
  }
}
