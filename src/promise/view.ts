// A view is a pool that shares its parent's connections, and carries a request's terms itself.
import type { EventEmitter } from "node:events"
import type { Effect } from "effect"
import type { UnknownError } from "#effect"
import type { ReadOptions } from "../cluster/readOnly.js"
import { UNNAMED } from "../core/Lane.js"
import { readLaneName } from "../options/lanes.js"
import type { Background } from "../pool/Background.js"
import type { ConnectionPoolError } from "../pool/errors.js"
import { checkSignal, type Signals } from "../session/cancel/signals.js"
import type { RequestSettings } from "../session/settings/requestSettings.js"

export interface ViewTerms {
  readonly settings: RequestSettings | undefined
  readonly lane: string
  readonly signals: Signals | undefined
  /** Set on a `readOnly` view. */
  readonly reading: ReadOptions | undefined
  /** Set by `withFiber`. It starts a fiber in that one's context, with its span and its sandbox. */
  readonly fork: Background["fork"] | undefined
}

export const NO_TERMS: ViewTerms = {
  settings: undefined,
  lane: UNNAMED,
  signals: undefined,
  reading: undefined,
  fork: undefined
}

/** The views that both Promise pools have. Each shares the pool's connections, is cheap enough to make for each request, and need not be ended. */
export interface Views {
  /**
   * A view whose calls wait in this lane. Lanes take fair turns, and the option `lanes` gives them limits.
   * @example const rows = new Pool({ lanes: { reports: { max: 2 } } }).withLane("reports").query("SELECT 1")
   */
  withLane(name: string): this
  /**
   * A view whose calls end when the signal aborts. They leave the queue, or are stopped on the server and rolled back, and
   * reject with the signal's reason.
   * @example const rows = new Pool().withSignal(AbortSignal.timeout(500)).query("SELECT 1")
   */
  withSignal(signal: AbortSignal): this
  /**
   * For Effect programs: runs Promise code on a view that has the fiber's settings, lane, `readOnly` and sandbox. Interrupting
   * the fiber stops its calls. It fails as `Effect.tryPromise` does, except that a pool's error stays typed.
   * @example const { rows } = yield* Pool.from(pool).withFiber((view) => view.query("SELECT 1"))
   */
  withFiber<A>(f: (view: this) => PromiseLike<A>): Effect.Effect<A, ConnectionPoolError | UnknownError>
}

type Listener = (...args: Array<any>) => void

interface ViewState {
  readonly terms: ViewTerms
  /** The real pool. It has all the listeners, since its events are about connections that all its views use. */
  readonly root: EventEmitter
  /** Those that were added through this view, and go when it ends. */
  readonly listeners: Array<readonly [string | symbol, Listener]>
}

const state = Symbol("view")
type View = EventEmitter & { readonly [state]?: ViewState }

const adding = (method: "on" | "prependListener") =>
  function (this: View, event: string | symbol, listener: Listener): View {
    const { root, listeners } = this[state]!
    listeners.push([event, listener])
    // Prisma adds a listener for each tenant's view, and Node would warn of a leak.
    if (root.getMaxListeners() > 0)
      root.setMaxListeners(Math.max(root.getMaxListeners(), root.listenerCount(event) + 2))
    root[method](event, listener)
    return this
  }

function removeListener(this: View, event: string | symbol, listener: Listener): View {
  this[state]!.root.removeListener(event, listener)
  return this
}

const emitterMethods = {
  on: adding("on"),
  addListener: adding("on"),
  prependListener: adding("prependListener"),
  removeListener,
  off: removeListener,
  removeAllListeners(this: View, only?: string | symbol): View {
    for (const [event, listener] of this[state]!.listeners) if ((only ?? event) === event) this.off(event, listener)
    return this
  }
} satisfies Partial<Record<keyof EventEmitter, unknown>>

export const isView = (pool: View): boolean => pool[state] !== undefined

export const termsOf = (pool: View): ViewTerms => pool[state]?.terms ?? NO_TERMS

/** It has the terms of its parent, but for `changes`. `methods` are those that must see the view as their `this`. */
export const makeView = <Pool extends View>(
  parent: Pool,
  changes: Partial<ViewTerms>,
  methods: ReadonlyArray<string>
): Pool => {
  const own: ViewState = {
    terms: { ...termsOf(parent), ...changes },
    root: parent[state]?.root ?? parent,
    listeners: []
  }
  const view = Object.defineProperty(Object.create(parent) as Pool, state, { value: own })
  // A wrapper that was assigned to the parent is often bound to it, and would run the view's calls without its terms.
  const ofClass = Object.getPrototypeOf(own.root) as Record<string, unknown>
  return Object.assign(view, emitterMethods, Object.fromEntries(methods.map((name) => [name, ofClass[name]])))
}

export const inLane = (name: unknown): Partial<ViewTerms> => ({ lane: readLaneName(name) })

export const underSignal = (parent: View, signal: unknown): Partial<ViewTerms> => ({
  signals: [...(termsOf(parent).signals ?? []), checkSignal(signal, "withSignal")]
})

export const endView = (view: View): void => void view.removeAllListeners()
