import { TransactionConnection } from "@effect/sql/SqlClient"
import type { Connection } from "@effect/sql/SqlConnection"
import { SqlError } from "@effect/sql/SqlError"
import { Context, Effect } from "effect"

const message =
  "A statement for another SQL client was run inside this client's transaction, and would have reached the " +
  "wrong database. Run it outside withTransaction, or open that client's transaction first."
const refusal = Effect.failSync(() => new SqlError({ message }))

/**
 * `@effect/sql` keeps the transactions of all clients under one tag, and `SqlResolver` carries only that tag into its
 * batches, so ours must live there too. Our clients look for their own in the chain. A stock client calls the entry as
 * a connection, and gets the stock transaction further out, if there is one.
 */
class Entry implements Connection {
  constructor(
    readonly client: object,
    readonly transaction: unknown,
    readonly outer: Connection | undefined
  ) {}

  execute: Connection["execute"] = (...args) => this.outer?.execute(...args) ?? refusal
  executeRaw: Connection["executeRaw"] = (...args) => this.outer?.executeRaw(...args) ?? refusal
  executeValues: Connection["executeValues"] = (...args) => this.outer?.executeValues(...args) ?? refusal
  executeUnprepared: Connection["execute"] = (...args) => this.outer?.executeUnprepared(...args) ?? refusal
  executeStream: Connection["executeStream"] = (...args) => this.outer?.executeStream(...args) ?? refusal
}

type Services = Context.Context<never>
type Current = Context.Tag.Service<typeof TransactionConnection> | undefined

const currentIn = (context: Services): Current => context.unsafeMap.get(TransactionConnection.key) as Current

export const findTransaction = (context: Services, client: object): unknown => {
  let entry = currentIn(context)?.[0]
  while (entry instanceof Entry && entry.client !== client) entry = entry.outer
  return entry instanceof Entry ? entry.transaction : undefined
}

export const addTransaction = (context: Services, client: object, transaction: unknown): Services => {
  const [outer, depth = -1] = currentIn(context) ?? []
  return Context.add(context, TransactionConnection, [new Entry(client, transaction, outer), depth + 1])
}
