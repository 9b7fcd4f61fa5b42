import { Config, ConfigProvider, Duration, Effect, Option } from "effect"
import type { Watched } from "../effect/shapes.js"

export type ConfigError = Config.ConfigError
export type WrapConfig<A> = Config.Wrap<A>

/** `undefined` for what is no duration. */
export const toMillis = (value: unknown): number | undefined => {
  // Duration takes NaN for zero, and any object for a sum of no units.
  const isTime = !Number.isNaN(value) && !(value?.constructor === Object && Object.keys(value).length === 0)
  return isTime
    ? Option.getOrUndefined(Option.map(Duration.fromInput(value as Duration.Input), Duration.toMillis))
    : undefined
}

export const badVariable = (_path: ReadonlyArray<string>, message: string): ConfigError =>
  new Config.ConfigError(new ConfigProvider.SourceError({ message }))

/** Loads `config`, and tells what it read. A blank variable counts as missing, as Effect has it for an empty one. */
export const loadWatched = (config: Config.Config<unknown>, advice: string): Effect.Effect<Watched, ConfigError> =>
  Effect.flatMap(ConfigProvider.ConfigProvider, (provider) => {
    let [path, text]: [Array<string>, string | undefined] = [[], undefined]
    const watched = ConfigProvider.make((at) =>
      Effect.map(provider.load(at), (node) => {
        ;[path, text] = [at.map(String), node?.value?.trim() || undefined]
        return node?._tag !== "Value" ? node : text === undefined ? undefined : ConfigProvider.makeValue(text)
      })
    )
    return Effect.matchEffect(config.parse(watched), {
      onSuccess: (value) => Effect.succeed({ path, value, parsed: true }),
      onFailure: (error) => {
        if (error.cause._tag === "SourceError") return Effect.fail(error)
        return text === undefined
          ? Effect.fail(badVariable(path, `${path.join("_")} is not set, or is empty. ${advice}`))
          : Effect.succeed({ path, value: text, parsed: false })
      }
    })
  })
