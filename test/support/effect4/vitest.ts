// Stands in for @effect/vitest, whose version for Effect 4 needs a newer Node than this project supports.
import { Effect } from "effect"
import * as Vitest from "vitest"
import { onTestClock } from "./effect.js"

export * from "vitest"

const tester = (provide) => {
  const on = (register) => (name, body, options) =>
    register(name, typeof options === "number" ? { timeout: options } : (options ?? {}), (context) =>
      Effect.runPromise(provide(Effect.suspend(() => body(context))), { signal: context.signal })
    )
  return Object.assign(on(Vitest.it), {
    skipIf: (condition) => on(Vitest.it.skipIf(condition)),
    runIf: (condition) => on(Vitest.it.runIf(condition)),
    each: (cases) => (name, body, options) =>
      on((name, options, run) => Vitest.it.for(cases)(name, options, (each, context) => run({ ...context, each })))(
        name,
        ({ each }) => body(each),
        options
      )
  })
}

export const it = Object.assign(Vitest.it, {
  effect: tester(onTestClock),
  scoped: tester((effect) => onTestClock(Effect.scoped(effect))),
  live: tester((effect) => effect),
  scopedLive: tester(Effect.scoped)
})
