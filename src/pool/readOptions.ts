// Turns `Duration`, `Redacted` and `Config` options into plain values, and a bad option into a typed error.
import { Config, Effect, type Layer, Redacted } from "effect"
import { badVariable, type ConfigError, layerUnwrap, loadWatched, toMillis } from "#effect"
import { laneRules } from "../options/lanes.js"
import { BadOption, refusal, type Rule, timeFromText } from "../options/rules.js"
import { allRules } from "../options/settings.js"
import { configError, PoolConfigError } from "./errors.js"
import { SharedBudget } from "./SharedBudget.js"
import type { Configurable } from "./PoolOptions.js"

export type Secret = string | Redacted.Redacted

export const reveal = (secret: Secret): string => (Redacted.isRedacted(secret) ? Redacted.value(secret) : secret)

/** Options whose times are in milliseconds, and whose URL is text. */
export type Plain<Options> = Omit<Options, "url"> & { readonly url?: string | undefined }

/** What is no time is left as it is, for a rule to refuse. */
export const millisOf = (value: unknown): unknown =>
  toMillis(value) ?? (typeof value === "string" ? timeFromText(value.trim()) : value)

const plainValue = (option: string, value: unknown): unknown =>
  allRules.get(option)?.isTime
    ? millisOf(value)
    : option === "url"
      ? reveal(value as Secret)
      : option === "budget"
        ? SharedBudget.of(value)
        : value

/** Throws `PoolConfigError` if `read` refuses an option. */
export const readOptions = <Options extends object, A>(options: Options, read: (plain: Plain<Options>) => A): A => {
  try {
    const plain = Object.entries(options).map(([option, value]) => [option, plainValue(option, value)])
    return read(Object.fromEntries(plain) as Plain<Options>)
  } catch (error) {
    throw error instanceof BadOption ? configError(error) : error
  }
}

/** `readOptions` as an Effect with a typed failure. */
export const checkOptions = <Options extends object, A>(
  options: Options,
  read: (plain: Plain<Options>) => A
): Effect.Effect<A, PoolConfigError> =>
  Effect.suspend(() => {
    try {
      return Effect.succeed(readOptions(options, read))
    } catch (error) {
      return error instanceof PoolConfigError ? Effect.fail(error) : Effect.die(error)
    }
  })

type Loading<A> = Effect.Effect<A, ConfigError>

/** Loads a size or a time, so that a refusal can name its variable. */
const loadNumeric = (option: string, rule: Rule<unknown>, config: Config.Config<unknown>): Loading<unknown> =>
  Effect.flatMap(loadWatched(config, rule.advice), ({ path, value, parsed }) => {
    const meant = plainValue(option, typeof value === "string" ? rule.fromText!(value.trim()) : value)
    return parsed && (meant === undefined || rule.accepts(meant))
      ? Effect.succeed(meant)
      : Effect.fail(badVariable(path, `${path.join("_")} (option ${option}) ${refusal(rule, value)}`))
  })

const load = (value: unknown, option = ""): Loading<unknown> => {
  const limit = /^lanes\..*\.(reserve|max)$/s.exec(option)?.[1] as keyof typeof laneRules | undefined
  const rule: Rule<unknown> | undefined = limit ? laneRules[limit] : allRules.get(option)
  if (Config.isConfig(value)) return rule?.fromText ? loadNumeric(option, rule, value) : value
  if (Array.isArray(value)) return Effect.forEach(value, (item) => load(item))
  if (!value || Object.getPrototypeOf(value) !== Object.prototype || Effect.isEffect(value))
    return Effect.succeed(value)
  const nameOf = (key: string): string => (/^lanes(\.|$)/.test(option) ? `${option}.${key}` : key)
  return Effect.all(Object.fromEntries(Object.entries(value).map(([key, field]) => [key, load(field, nameOf(key))])))
}

/** Builds a layer from options in which every `Config` has been replaced by its value. */
export const layerFromConfig = <Options, A, E, R>(
  options: Configurable<Options>,
  layer: (options: Options) => Layer.Layer<A, E, R>
): Layer.Layer<A, E | ConfigError, R> => layerUnwrap(Effect.map(load(options) as Loading<Options>, layer))
