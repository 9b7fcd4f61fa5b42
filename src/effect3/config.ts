import * as E from "effect"
import { Config, ConfigProvider, Duration, Effect, Option } from "effect"
import type { Watched } from "../effect/shapes.js"

export type ConfigError = E.ConfigError.ConfigError
export type WrapConfig<A> = Config.Config.Wrap<A>

// Duration.decode turns a negative time or NaN into zero without a word.
const isNegativeOrNaN = (value: unknown): boolean =>
  [value].flat().some((part) => !Duration.isDuration(part) && !(Number.parseFloat(String(part)) >= 0))

/** `undefined` for what is no duration. */
export const toMillis = (value: unknown): number | undefined => {
  const millis = Option.getOrUndefined(Option.map(Duration.decodeUnknown(value), Duration.toMillis))
  return millis === 0 && isNegativeOrNaN(value) ? undefined : millis
}

export const badVariable = (path: ReadonlyArray<string>, message: string): ConfigError =>
  E.ConfigError.InvalidData([...path], message)

/** Loads `config`, and tells what it read. An empty variable counts as missing, where `Config.integer` would see 0. */
export const loadWatched = (config: Config.Config<unknown>, advice: string): Effect.Effect<Watched, ConfigError> =>
  Effect.configProviderWith(({ flattened }) => {
    let [path, text]: [Array<string>, string | undefined] = [[], undefined]
    const watched = ConfigProvider.makeFlat({
      patch: flattened.patch,
      enumerateChildren: (at) => flattened.enumerateChildren(at),
      load: (at, primitive, split) =>
        Effect.flatMap(flattened.load(at, Config.string() as Config.Config.Primitive<string>, false), ([found]) => {
          ;[path, text] = [[...at], found]
          return text?.trim()
            ? flattened.load(at, primitive, split)
            : Effect.fail(E.ConfigError.MissingData(path, `It is empty. ${advice}`))
        })
    })
    const loaded = Effect.map(ConfigProvider.fromFlat(watched).load(config), (value) => ({ path, value, parsed: true }))
    const unparsed = Effect.sync((): Watched => ({ path, value: text, parsed: false }))
    return Effect.catchIf(loaded, E.ConfigError.isInvalidData, () => unparsed)
  })
