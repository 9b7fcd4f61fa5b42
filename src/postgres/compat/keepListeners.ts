import type { EventEmitter } from "node:events"

type Listener = (...args: Array<unknown>) => void

/** Notes the listeners that these emitters have. Gives a function that removes any that have been added since. */
export const keepListeners = (...emitters: ReadonlyArray<EventEmitter>): (() => void) => {
  const listed = (emitter: EventEmitter): Array<readonly [string | symbol, Listener]> =>
    emitter
      .eventNames()
      .flatMap((event) => emitter.listeners(event).map((listener) => [event, listener as Listener] as const))
  const known = new Set(emitters.flatMap(listed).map(([, listener]) => listener))
  return () => {
    for (const emitter of emitters)
      for (const [event, listener] of listed(emitter)) if (!known.has(listener)) emitter.off(event, listener)
  }
}
