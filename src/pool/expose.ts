import { Effect } from "effect"
import { readOption } from "../options/rules.js"
import { checkOptions, readSizes } from "../options/settings.js"
import { Site } from "../diagnostics/site.js"
import type { ConnectionPool } from "./api.js"
import { readDiagnosis, readStats } from "./inspect.js"
import type { RunningPool } from "./startPool.js"

/** The public face of a running pool. It holds nothing but closures, so logging it shows no connection. */
export const expose = <C, A>({ engine, lender, resize }: RunningPool<C, A>): ConnectionPool<A> => {
  const { captureSites } = engine.settings
  let chosenMinSize = engine.settings.minSize

  const use: ConnectionPool<A>["use"] = (f, options) => {
    const site = captureSites ? new Site(1) : undefined
    return options === undefined
      ? lender.use(site, f)
      : Effect.suspend(() => lender.use(site, f, readOption(options, "waitTimeout", undefined)))
  }
  const get = (): ConnectionPool<A>["get"] => lender.get(captureSites ? new Site(1) : undefined)

  const members: Omit<ConnectionPool<A>, "get"> = {
    use,
    invalidate: (handle) =>
      engine.transition((state, now) => {
        const slots = [...state.slots].filter(
          (slot) => slot.loan?.held?.handle === handle || (engine.connections.get(slot) as unknown) === handle
        )
        state.invalidate(slots, now)
      }),
    invalidateAll: engine.transition((state, now) => state.invalidate(state.slots, now)),
    resize: (sizes) =>
      Effect.flatMap(
        checkOptions(() => readSizes(sizes, engine.state.limits.maxSize)),
        ({ maxSize, minSize }) => {
          chosenMinSize = minSize ?? chosenMinSize
          return resize(maxSize, Math.min(chosenMinSize ?? maxSize, maxSize))
        }
      ),
    suspend: engine.transition((state, now) => state.setSuspended(true, now)),
    resume: engine.transition((state, now) => state.setSuspended(false, now)),
    stats: Effect.sync(() => readStats(engine)),
    diagnose: Effect.sync(() => readDiagnosis(engine))
  }
  // A getter, so that the line which reads `pool.get` is on the stack.
  return Object.defineProperty(members, "get", { get, enumerable: true }) as ConnectionPool<A>
}
