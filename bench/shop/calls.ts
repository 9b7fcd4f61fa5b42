// What the shop's application asks of its database.
import { CATEGORIES, CUSTOMERS, ORDERS, PRODUCTS } from "./schema.js"

export interface Step {
  readonly text: string
  readonly values: () => Array<number | string>
}

/** One statement, or several in a transaction. */
export interface Call {
  readonly name: string
  /** How many of a hundred calls are this one. */
  readonly weight: number
  readonly steps: ReadonlyArray<Step>
}

const upTo = (most: number) => (): number => 1 + Math.floor(Math.random() * most)
const [customer, product, category, order] = [upTo(CUSTOMERS), upTo(PRODUCTS), upTo(CATEGORIES), upTo(ORDERS)]

const step = (text: string, ...values: Array<() => number | string>): Step => ({
  text,
  values: () => values.map((value) => value())
})
const call = (name: string, weight: number, ...steps: Array<Step>): Call => ({ name, weight, steps })

export const calls: ReadonlyArray<Call> = [
  call("a product", 20, step("SELECT id, name, price, stock, details FROM products WHERE id = $1", product)),
  call("a customer, under a policy", 10, step("SELECT id, name, email FROM customers WHERE id = $1", customer)),
  call(
    "a customer by email",
    5,
    step("SELECT id, name FROM customers WHERE email = $1", () => `${customer()}@example.com`)
  ),
  call("an order, under a helper's policy", 8, step("SELECT id, status, created_at FROM orders WHERE id = $1", order)),
  call(
    "a category's page",
    8,
    step("SELECT id, name, price FROM products WHERE category_id = $1 ORDER BY price LIMIT 10", category)
  ),
  call(
    "a product and its category",
    7,
    step(
      "SELECT p.name, c.name AS category FROM products p JOIN categories c ON c.id = p.category_id WHERE p.id = $1",
      product
    )
  ),
  call(
    "a customer's latest orders",
    5,
    step(
      "SELECT id, status FROM orders WHERE customer_id = $1 AND created_at > now() - interval '30 days' ORDER BY id DESC LIMIT 5",
      customer
    )
  ),
  call(
    "an order's lines",
    5,
    step(
      "SELECT o.status, p.name, l.quantity FROM orders o JOIN order_lines l ON l.order_id = o.id JOIN products p ON p.id = l.product_id WHERE o.id = $1",
      order
    )
  ),
  call("an order's total, from a view", 3, step("SELECT total FROM order_totals WHERE order_id = $1", order)),
  call("a rating", 4, step("SELECT count(*), round(avg(stars), 1) FROM reviews WHERE product_id = $1", product)),
  call(
    "a cart",
    5,
    step(
      "SELECT p.name, i.quantity FROM cart_items i JOIN products p ON p.id = i.product_id WHERE i.customer_id = $1",
      customer
    )
  ),
  call(
    "an upsert into a cart",
    4,
    step(
      "INSERT INTO cart_items VALUES ($1, $2, 1) ON CONFLICT (customer_id, product_id) DO UPDATE SET quantity = cart_items.quantity + 1",
      customer,
      product
    )
  ),
  call("a delete from a cart", 2, step("DELETE FROM cart_items WHERE customer_id = $1", customer)),
  call(
    "an update, with a trigger",
    3,
    step("UPDATE customers SET name = $2 WHERE id = $1", customer, () => `customer ${customer()}`)
  ),
  call(
    "an insert, with an identity key",
    2,
    step(
      "INSERT INTO reviews (product_id, customer_id, stars) VALUES ($1, $2, $3) RETURNING id",
      product,
      customer,
      upTo(5)
    )
  ),
  call(
    "a checkout, in a transaction",
    4,
    step("UPDATE products SET stock = stock - 1 WHERE id = $1 RETURNING price", product),
    step("INSERT INTO orders (customer_id) VALUES ($1) RETURNING id", customer),
    step("INSERT INTO order_lines (order_id, product_id, quantity) VALUES ($1, $2, 1)", order, product)
  ),
  call(
    "a payment, in a transaction",
    3,
    step("SELECT status FROM orders WHERE id = $1", order),
    step("UPDATE orders SET status = 'paid' WHERE id = $1", order)
  ),
  call("a function that changes the session", 1, step("SELECT act_as($1)", customer)),
  call(
    "the same, in a transaction",
    1,
    step("SELECT act_as($1) AS actor", customer),
    step("UPDATE products SET price = price WHERE id = $1", product)
  )
]

const byWeight = calls.flatMap((call) => Array<Call>(call.weight).fill(call))

export const anyCall = (): Call => byWeight[Math.floor(Math.random() * byWeight.length)]!
