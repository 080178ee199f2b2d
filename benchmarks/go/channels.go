// The programs of benchmarks/native.py, in Go.
//
// Each line of input is "NAME WIDTH COUNT". The answer is the sum of all that was received.
package main

import (
	"fmt"
	"sync"
)

const capacity, batch = 1024, 256

// Send 0 to count-1.
func produce(out chan<- int64, count int64) {
	for i := int64(0); i < count; i++ {
		out <- i
	}
}

// One channel, with width senders and as many receivers.
func pairs(width int, count int64) (total int64) {
	items, sums := make(chan int64, capacity), make(chan int64)
	var senders sync.WaitGroup
	senders.Add(width)
	for i := 0; i < width; i++ {
		go func() {
			produce(items, count)
			senders.Done()
		}()
		go func() {
			var sum int64
			for item := range items {
				sum += item
			}
			sums <- sum
		}()
	}
	senders.Wait()
	close(items)
	for i := 0; i < width; i++ {
		total += <-sums
	}
	return total
}

// One sender and one receiver of slices, with as many items buffered as in pairs. The sender gets
// each slice from take, and the receiver passes it to release.
func batches(count int64, take func() []int64, release func([]int64)) (total int64) {
	slices := make(chan []int64, capacity/batch)
	go func() {
		for start := int64(0); start < count; start += batch {
			slice := take()
			for i := range slice {
				slice[i] = start + int64(i)
			}
			slices <- slice
		}
		close(slices)
	}()
	for slice := range slices {
		for _, item := range slice {
			total += item
		}
		release(slice)
	}
	return total
}

func newSlices(_ int, count int64) int64 {
	return batches(count, func() []int64 { return make([]int64, batch) }, func([]int64) {})
}

// The slices go back by a second channel. Each end holds one, beside those in the buffer.
func reusedSlices(_ int, count int64) int64 {
	free := make(chan []int64, capacity/batch+2)
	for len(free) < cap(free) {
		free <- make([]int64, batch)
	}
	return batches(count, func() []int64 { return <-free }, func(slice []int64) { free <- slice })
}

// Four channels, each with a sender, and one receiver that selects.
func fanIn(_ int, count int64) (total int64) {
	var channels [4]chan int64
	for i := range channels {
		channels[i] = make(chan int64, capacity)
		go produce(channels[i], count)
	}
	for i := int64(0); i < 4*count; i++ {
		select {
		case item := <-channels[0]:
			total += item
		case item := <-channels[1]:
			total += item
		case item := <-channels[2]:
			total += item
		case item := <-channels[3]:
			total += item
		}
	}
	return total
}

// Round trips over two unbuffered channels.
func pingPong(_ int, count int64) (total int64) {
	ping, pong := make(chan int64), make(chan int64)
	go func() {
		for item := range ping {
			pong <- item
		}
	}()
	for i := int64(0); i < count; i++ {
		ping <- i
		total += <-pong
	}
	close(ping)
	return total
}

func main() {
	programs := map[string]func(int, int64) int64{
		"pairs": pairs, "fan_in": fanIn, "ping_pong": pingPong,
		"new_slices": newSlices, "reused_slices": reusedSlices,
	}
	for {
		var name string
		var width int
		var count int64
		if _, err := fmt.Scan(&name, &width, &count); err != nil {
			return
		}
		fmt.Println(programs[name](width, count))
	}
}
