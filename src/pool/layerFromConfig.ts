import { Config, ConfigError, ConfigProvider, Effect, Layer, Predicate } from "effect"
import type { Configurable } from "./PoolOptions.js"
import { refusal, type Rule, ruleFor } from "../options/rules.js"

type Loading<A> = Effect.Effect<A, ConfigError.ConfigError>

/**
 * Loads a size or a time while watching what the `Config` reads. That gives the variable's name for the message, and
 * shows an empty variable, which `Config.integer` would take for 0.
 */
const loadNumeric = (option: string, rule: Rule, config: Config.Config<unknown>): Loading<unknown> =>
  Effect.configProviderWith(({ flattened }) => {
    let variable: Array<string> = []
    let text: string | undefined
    const watched = ConfigProvider.makeFlat({
      patch: flattened.patch,
      enumerateChildren: (path) => flattened.enumerateChildren(path),
      load: (path, primitive, split) =>
        Effect.flatMap(flattened.load(path, Config.string() as Config.Config.Primitive<string>, false), ([found]) => {
          variable = [...path]
          text = found
          return text?.trim()
            ? flattened.load(path, primitive, split)
            : Effect.fail(ConfigError.MissingData(variable, `It is empty. Set it to ${rule.accepted}.`))
        })
    })
    const refuse = (value: unknown): Loading<never> =>
      Effect.fail(ConfigError.InvalidData(variable, `${variable.join("_")} (option ${option}) ${refusal(rule, value)}`))
    return Effect.matchEffect(ConfigProvider.fromFlat(watched).load(config), {
      onFailure: (error) => (ConfigError.isInvalidData(error) ? refuse(text) : Effect.fail(error)),
      onSuccess: (loaded) => {
        const value = typeof loaded === "string" ? rule.fromText(loaded.trim()) : loaded
        return value === undefined || rule.read(value) !== undefined ? Effect.succeed(value) : refuse(loaded)
      }
    })
  })

const isPlainRecord = (value: unknown): value is Record<string, unknown> =>
  Predicate.isRecord(value) && Object.getPrototypeOf(value) === Object.prototype && !Effect.isEffect(value)

const load = (value: unknown, option = ""): Loading<unknown> => {
  if (Config.isConfig(value)) {
    const rule = ruleFor(option)
    return rule ? loadNumeric(option, rule, value) : value
  }
  if (Array.isArray(value)) return Effect.forEach(value, (item) => load(item))
  if (!isPlainRecord(value)) return Effect.succeed(value)
  return Effect.all(Object.fromEntries(Object.entries(value).map(([key, field]) => [key, load(field, key)])))
}

/** Builds a layer from options in which every `Config` has been replaced by its value. */
export const layerFromConfig = <Options, A, E, R>(
  options: Configurable<Options>,
  layer: (options: Options) => Layer.Layer<A, E, R>
): Layer.Layer<A, E | ConfigError.ConfigError, R> =>
  Layer.unwrapEffect(Effect.map(load(options) as Loading<Options>, layer))
