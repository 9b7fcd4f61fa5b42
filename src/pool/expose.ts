import { Effect, Exit } from "effect"
import { suspendWith } from "#effect"
import { checkReserves } from "../options/lanes.js"
import { read } from "../options/rules.js"
import { poolRules, readSizes } from "../options/settings.js"
import { checkReady, type ConnectionPool } from "./api.js"
import { readStats } from "./inspect.js"
import type { ConnectionWorkers } from "./ConnectionWorkers.js"
import type { Lender } from "./Lender.js"
import type { AnyEffect, Parts } from "./parts.js"
import { probeReadiness } from "./readiness.js"
import { checkOptions, readOptions } from "./readOptions.js"
import type { Recorder } from "./Recorder.js"
import type { SiteSampler } from "./SiteSampler.js"

/** Its `invalidate` takes any value, so that it can also be used as a pool of a supertype of `A`. */
export interface PublicPool<A> extends Omit<ConnectionPool<A>, "invalidate"> {
  readonly invalidate: (connection: unknown) => Effect.Effect<void>
}

interface LoanOptions {
  readonly waitTimeout?: unknown
  readonly leakTimeout?: unknown
}

const readOwn = (options: LoanOptions): Array<number | undefined> =>
  (["waitTimeout", "leakTimeout"] as const).map((name) =>
    options[name] === undefined ? undefined : read(name, options[name], poolRules[name])
  )

const borrowing = Symbol("borrowing")
type Borrowing = Record<typeof borrowing, { readonly get: Lender<unknown>["get"]; readonly sites: SiteSampler }>

// `pool.get` is a getter, so that the line which reads it is on the stack. All pools use this same descriptor, so V8
// gives them one hidden class.
const getter = {
  enumerable: true,
  get(this: Borrowing): unknown {
    const { get, sites } = this[borrowing]
    return get(sites.capture(2))
  }
}

/** The public face of a running pool. It holds nothing but closures, so logging it shows no connection. */
export const expose = <A>(
  parts: Parts,
  lender: Lender<A>,
  { connections, permits }: ConnectionWorkers,
  recorder: Recorder,
  sites: SiteSampler
): PublicPool<A> => {
  const { settings, state } = parts
  const run = (f: (now: number) => void): Effect.Effect<void> => (parts.transition(f), Exit.void)
  const change = (f: (now: number) => void): Effect.Effect<void> => suspendWith(run, f)
  let chosenMinSize = settings.minSize

  const use = (f: (handle: A) => AnyEffect, options?: LoanOptions): AnyEffect => {
    const site = sites.capture(sites.depth, f)
    if (!options) return lender.use(site, f)
    return Effect.suspend(() => {
      const [waitTimeout, leakTimeout] = readOptions(options, readOwn)
      return lender.use(site, f, waitTimeout, undefined, leakTimeout)
    })
  }

  const members: Omit<PublicPool<A>, "get"> = {
    use: use as PublicPool<A>["use"],
    invalidate: (handle) =>
      change((now) => {
        const slots = [...state.slots].filter(
          (slot) => slot.loan?.lent?.handle === handle || connections.get(slot) === handle
        )
        state.invalidate(slots, now)
      }),
    invalidateAll: change((now) => state.invalidate(state.slots, now)),
    resize: (sizes) =>
      Effect.gen(function* () {
        const { maxSize, minSize } = yield* checkOptions(sizes, (plain) => {
          const read = readSizes(plain, state.limits.maxSize)
          checkReserves(settings.lanes, read.maxSize, "maxSize would be")
          return read
        })
        chosenMinSize = minSize ?? chosenMinSize
        yield* permits.resize(maxSize)
        if (lender.admission) yield* lender.admission.resize(maxSize)
        parts.transition((now) => state.resize(maxSize, Math.min(chosenMinSize ?? maxSize, maxSize), now))
        parts.budget?.warnIfFloorsDoNotFit(parts.background)
      }).pipe(Effect.uninterruptible),
    suspend: change((now) => state.setSuspended(true, now)),
    resume: change((now) => state.setSuspended(false, now)),
    stats: Effect.sync(() => readStats(parts)),
    diagnose: Effect.sync(() => recorder.diagnose()),
    history: Effect.sync(() => recorder.history())
  }
  return Object.defineProperties(members, {
    [checkReady]: { value: () => probeReadiness(parts, lender.use) },
    [borrowing]: { value: { get: lender.get, sites } },
    get: getter
  }) as PublicPool<A>
}
