import { TransactionConnection } from "@effect/sql/SqlClient"
import type { Connection } from "@effect/sql/SqlConnection"
import { SqlError } from "@effect/sql/SqlError"
import { Context, Effect, Stream } from "effect"

const refusal = Effect.failSync(
  () =>
    new SqlError({
      message:
        "A statement for another SQL client was run inside this client's transaction, and would have reached the " +
        "wrong database. Run it outside withTransaction, or open that client's transaction first."
    })
)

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

  execute(...args: Parameters<Connection["execute"]>): ReturnType<Connection["execute"]> {
    return this.outer?.execute(...args) ?? refusal
  }
  executeRaw(...args: Parameters<Connection["executeRaw"]>): ReturnType<Connection["executeRaw"]> {
    return this.outer?.executeRaw(...args) ?? refusal
  }
  executeValues(...args: Parameters<Connection["executeValues"]>): ReturnType<Connection["executeValues"]> {
    return this.outer?.executeValues(...args) ?? refusal
  }
  executeUnprepared(...args: Parameters<Connection["execute"]>): ReturnType<Connection["execute"]> {
    return this.outer?.executeUnprepared(...args) ?? refusal
  }
  executeStream(...args: Parameters<Connection["executeStream"]>): ReturnType<Connection["executeStream"]> {
    return this.outer?.executeStream(...args) ?? Stream.fromEffect(refusal)
  }
}

type Current = Context.Tag.Service<typeof TransactionConnection> | undefined

const currentIn = (context: Context.Context<never>): Current =>
  context.unsafeMap.get(TransactionConnection.key) as Current

export const findTransaction = (context: Context.Context<never>, client: object): unknown => {
  let entry = currentIn(context)?.[0]
  while (entry instanceof Entry && entry.client !== client) entry = entry.outer
  return entry instanceof Entry ? entry.transaction : undefined
}

export const addTransaction = (
  context: Context.Context<never>,
  client: object,
  transaction: unknown
): Context.Context<never> => {
  const [outer, depth = -1] = currentIn(context) ?? []
  return Context.add(context, TransactionConnection, [new Entry(client, transaction, outer), depth + 1])
}
