// A borrower's call on mysql2's own client. The commands that it makes wait in the session's queue like any statement.
import type mysql from "mysql2"
import { property } from "../../diagnostics/words.js"
import type { Statement, WireEvents } from "../../session/Wire.js"
import { abortCommand, answerCommand, collectCommands, type Command, divertPrepared } from "./internals.js"
import { failCommand, hasCallback } from "./internals.js"

export interface RawStatement extends Statement {
  readonly commands: ReadonlyArray<Command>
}

const transactionTexts: Record<string, string> = {
  beginTransaction: "START TRANSACTION",
  commit: "COMMIT",
  rollback: "ROLLBACK",
  // These two roll back as well.
  reset: "ROLLBACK",
  changeUser: "ROLLBACK"
}
/** These undo the connection's set-up, or give the borrower an object that could use the connection after the loan. */
const preventsReuse = new Set(["prepare", "changeUser", "reset", "createBinlogStream"])
const endsConnection = new Set(["end", "destroy", "close"])

const enqueue = (events: WireEvents, commands: ReadonlyArray<Command>, text: unknown, values: unknown): void => {
  const last = commands.at(-1)!
  let isWaiting = true
  const refuse = (error: unknown): void => {
    if (!isWaiting) return
    isWaiting = false
    if (property(error, "reason") === "connection-lost") Object.assign(error as object, { fatal: true })
    process.nextTick(failCommand, last, error)
  }
  const statement: RawStatement = {
    commands,
    text: typeof text === "string" ? text : "",
    values: values as Array<unknown> | undefined,
    // The session may set this in a copy, which is much faster to make if it has the same fields.
    last: false,
    raw: {
      start: () => (isWaiting = false),
      refuse,
      answer: (result) => {
        if (isWaiting) process.nextTick(answerCommand, last, result)
        isWaiting = false
      },
      abort: (error, atOnce) => abortCommand(last, error, atOnce),
      streams: !hasCallback(last)
    }
  }
  events.enqueueRaw(statement)
}

/** `guard` is the stand-in for `client` that the borrower holds. */
export const rawCall = (
  client: mysql.Connection,
  events: WireEvents,
  method: string,
  args: Array<unknown>,
  guard: mysql.Connection
): unknown => {
  if (preventsReuse.has(method)) events.closeAfterLoan()
  // The promise wrapper keeps its `this`, which must be the guard.
  const call = (): unknown =>
    Reflect.apply(Reflect.get(client, method) as () => unknown, method === "promise" ? guard : client, args)
  if (endsConnection.has(method) || method === "unprepare" || method === "resume") {
    const returned = call()
    if (endsConnection.has(method)) events.died(new Error("the borrower ended the connection"))
    return returned
  }
  // The text is read before the call, in which mysql2 writes the values into a query object that it is given.
  const text = transactionTexts[method] ?? (typeof args[0] === "string" ? args[0] : property(args[0], "sql"))
  const [returned, commands] = collectCommands(client, call)
  if (commands.length === 0) return returned
  const values = (typeof args[1] === "function" ? undefined : args[1]) ?? property(args[0], "values")
  if (method === "prepare")
    divertPrepared(commands[0]!, { trace: client.config.trace }, (command) =>
      enqueue(events, [command], text, undefined)
    )
  enqueue(events, commands, text, values)
  return returned
}
