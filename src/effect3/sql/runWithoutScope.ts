import type { SqlError } from "@effect/sql/SqlError"
import * as Statement from "@effect/sql/Statement"
import { type Effect, type Effectable, Option } from "effect"
import { type Fiber, withFiber } from "../fibers.js"
import { withClientSpan } from "./withClientSpan.js"

type Rows = Effect.Effect<ReadonlyArray<unknown>, SqlError>
type Runnable = Statement.Statement<unknown> & Effectable.Class<ReadonlyArray<unknown>, SqlError>

export type Execute = (fiber: Fiber, text: string, values: ReadonlyArray<unknown>) => Rows

/**
 * Replaces a statement's `commit`, the method by which Effect runs it (no relation of SQL's COMMIT). The stock one opens
 * a `Scope` that we do not need, at a fifth of the cost of a one-row read. A statement transformer takes the stock path.
 */
export const runWithoutScope = (spanAttributes: ReadonlyArray<readonly [string, unknown]>, execute: Execute) =>
  function (this: Runnable): Rows {
    return withFiber((fiber, interruptible) => {
      if (Option.isSome(fiber.getFiberRef(Statement.currentTransformer))) {
        return (Object.getPrototypeOf(this) as Runnable).commit.call(this)
      }
      const [text, values] = this.compile()
      return withClientSpan(fiber, interruptible, "sql.execute", (span) => {
        for (const [key, value] of spanAttributes) span.attribute(key, value)
        span.attribute("db.operation.name", "execute")
        span.attribute("db.query.text", text)
        return execute(fiber, text, values)
      })
    })
  }
