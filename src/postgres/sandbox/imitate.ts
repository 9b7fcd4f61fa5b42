// pg has written a borrower's statement as usual. In a sandbox, the server gets it without its BEGIN and COMMIT.
import type pg from "pg"
import type { Statement } from "../../session/Wire.js"
import type { Classify } from "../../sqltext/classify.js"
import type { Script } from "../../sqltext/transactionControl.js"
import { message, simpleQuery } from "../protocol/messages.js"
import type { Pipeline } from "../protocol/Pipeline.js"
import { Reply } from "../protocol/replies.js"
import type { Step } from "../protocol/Request.js"
import type { Outgoing } from "../statements/Outgoing.js"
import type { StatementPlanner } from "../statements/StatementPlanner.js"

export interface Imitated extends Statement {
  readonly script?: Script
  readonly after?: ReadonlyArray<Step>
  readonly isStandalone?: boolean
}

export const imitate = (given: Outgoing, planner: StatementPlanner, pipeline: Pipeline, classify: Classify): void => {
  const { script, after } = given.statement as Imitated
  if (script?.body === undefined) return planner.send(Object.assign(given, { after }))
  const { body } = script
  let [first, last] = script.tags
  const tell = (tag: string | undefined): void => {
    if (tag) given.onReplies(message(Reply.commandComplete, tag, "\0"), Reply.commandComplete)
  }
  const done: Outgoing["done"] = (error, isFromPool) => {
    if (!error) for (const tag of [first, last]) tell(tag)
    given.done(error, isFromPool)
  }
  if (body === "") return pipeline.sync(() => done(undefined, false))
  planner.send({
    statement: { ...given.statement, text: body },
    traits: classify(body),
    after,
    protocol: given.protocol,
    count: given.count,
    // In the extended protocol the server refuses any script, as it does outside.
    messages: (...args) => (given.protocol === "simple" ? [simpleQuery(body)] : given.messages(...args)),
    onReplies: (...args) => {
      tell(first)
      first = undefined
      given.onReplies(...args)
    },
    onError: (...args) => given.onError(...args),
    done
  })
}

/** "Cannot run inside a transaction block", and a procedure's "invalid transaction termination". */
const needsNoTransaction = new Set<unknown>(["25001", "2D000"])

export const explainInSandbox = (error: pg.DatabaseError, statement: Imitated | undefined): Error => {
  if (!statement?.isStandalone || !needsNoTransaction.has(error.code)) return error
  error.message += " (a sandbox is one transaction, so run this before the sandbox begins)"
  return Object.assign(new Error(error.message), error)
}
